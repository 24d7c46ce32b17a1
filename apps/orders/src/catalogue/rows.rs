//! CSV rows, numbered as a spreadsheet numbers them and bounded in size.

use std::io::BufRead;

use anyhow::{Result, bail};
use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

const MAX_ROW_BYTES: usize = 1 << 20;
const MAX_COLUMNS: usize = 16_384;

pub(super) struct Rows<R> {
    input: R,
    parser: Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    pub(super) width: usize,
    /// The current row's number, from 1.
    pub(super) number: u64,
    /// The last byte consumed, which tells the end of a CRLF from an empty row.
    previous: u8,
}

impl<R: BufRead> Rows<R> {
    pub(super) fn new(input: R, separator: u8) -> Self {
        Self {
            input,
            parser: ReaderBuilder::new().delimiter(separator).build(),
            bytes: vec![0; MAX_ROW_BYTES],
            ends: vec![0; MAX_COLUMNS],
            width: 0,
            number: 0,
            previous: 0,
        }
    }

    /// Empty past the end of the row.
    pub(super) fn cell(&self, column: usize) -> &[u8] {
        if column >= self.width {
            return &[];
        }
        let start = column.checked_sub(1).map_or(0, |left| self.ends[left]);
        self.bytes[start..self.ends[column]].trim_ascii()
    }

    /// Moves to the next row that has anything in it. False at the end.
    pub(super) fn advance(&mut self) -> Result<bool> {
        loop {
            self.count_empty_lines()?;
            if !self.parse_row()? {
                return Ok(false);
            }
            if (0..self.width).any(|column| !self.cell(column).is_empty()) {
                return Ok(true);
            }
        }
    }

    /// The parser would skip these without counting them.
    fn count_empty_lines(&mut self) -> Result<()> {
        while let Some(&byte @ (b'\r' | b'\n')) = self.input.fill_buf()?.first() {
            self.number += u64::from((self.previous, byte) != (b'\r', b'\n'));
            self.previous = byte;
            self.input.consume(1);
        }
        Ok(())
    }

    fn parse_row(&mut self) -> Result<bool> {
        self.number += 1;
        self.width = 0;
        let (row, mut filled, mut quotes) = (self.number, 0, 0);
        loop {
            let input = self.input.fill_buf()?;
            let (result, read, wrote, ended) = self.parser.read_record(
                input,
                &mut self.bytes[filled..],
                &mut self.ends[self.width..],
            );
            quotes += input[..read].iter().filter(|&&byte| byte == b'"').count();
            self.previous = input[..read].last().copied().unwrap_or(self.previous);
            self.input.consume(read);
            filled += wrote;
            self.width += ended;
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::End => return Ok(false),
                // A stray quote swallows the rows below it, which must not pass unnoticed.
                ReadRecordResult::Record if quotes % 2 == 1 && breaks(&self.bytes[..filled]) => {
                    bail!("row {row}: a quotation mark is never closed")
                }
                ReadRecordResult::Record => return Ok(true),
                ReadRecordResult::OutputFull => {
                    bail!("row {row}: it is longer than 1 MiB; is a quotation mark left open?")
                }
                ReadRecordResult::OutputEndsFull => {
                    bail!("row {row}: it has more than {MAX_COLUMNS} columns")
                }
            }
        }
    }
}

/// Whether `text` runs over more than one line.
pub(super) fn breaks(text: &[u8]) -> bool {
    text.contains(&b'\n') || text.contains(&b'\r')
}
