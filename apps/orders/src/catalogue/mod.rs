//! Reads a CSV catalogue, as shops save it, one row at a time.

mod number;
mod rows;

use std::io::{BufReader, Chain, Cursor, Read};

use anyhow::{Result, anyhow, bail, ensure};

use crate::domain::{Currency, MAX_ID, MAX_NAME, ProductRequest, text_fault};
use rows::Rows;

pub(crate) use number::DecimalMark;

const COLUMNS: [&str; 4] = ["sku", "name", "price", "stock"];
const SKU: usize = 0;
const NAME: usize = 1;
const PRICE: usize = 2;
const STOCK: usize = 3;
const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must come within this much of the file.
const HEAD_BYTES: u64 = 64 << 10;
const MAX_FAULTS: usize = 20;

/// A product, and the row that it came from.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) row: u64,
    pub(crate) sku: String,
    pub(crate) product: ProductRequest,
}

/// Yields entries until a row is wrong, and then one error that lists the wrong rows.
pub(crate) struct Catalogue<R> {
    rows: Rows<BufReader<Chain<Cursor<Vec<u8>>, R>>>,
    header: Header,
    currency: Currency,
    mark: Option<DecimalMark>,
}

struct Header {
    separator: u8,
    row: u64,
    width: usize,
    /// Where each of `COLUMNS` is.
    positions: [usize; 4],
}

impl<R: Read> Catalogue<R> {
    /// `text` is UTF-8.
    pub(crate) fn new(mut text: R, currency: Currency, mark: Option<DecimalMark>) -> Result<Self> {
        let mut head = Vec::new();
        text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let header = Header::find(&head)?;
        let text = BufReader::with_capacity(64 << 10, Cursor::new(head).chain(text));
        let mut rows = Rows::new(text, header.separator);
        while rows.number < header.row && rows.advance()? {}
        Ok(Self {
            rows,
            header,
            currency,
            mark,
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        self.check_width()?;
        let (sku, name) = (self.text(SKU, MAX_ID)?, self.text(NAME, MAX_NAME)?);
        if number::is_scientific(sku) {
            return Err(self.fault(SKU, format_args!("{sku:?} {}", number::Fault::Scientific)));
        }
        let text = self.text(PRICE, MAX_ID)?;
        let (price_cents, price_mark) = number::price(text, self.currency, self.mark)
            .map_err(|fault| self.fault(PRICE, format_args!("{text:?} {fault}")))?;
        let text = self.text(STOCK, MAX_ID)?;
        let stock = number::stock(text, self.mark, price_mark)
            .map_err(|fault| self.fault(STOCK, format_args!("{text:?} {fault}")))?;
        Ok(Entry {
            row: self.rows.number,
            sku: sku.into(),
            product: ProductRequest {
                name: name.into(),
                price_cents,
                stock,
            },
        })
    }

    /// An unquoted separator, as in `2,55`, pushes the rest of its row into the wrong columns.
    fn check_width(&self) -> Result<()> {
        let (width, expected) = (self.rows.width, self.header.width);
        let spilled = (expected..width).any(|column| !self.rows.cell(column).is_empty());
        // A shift into a column that is ignored leaves only the row's width as evidence.
        let last_is_read = self.header.positions.contains(&(expected - 1));
        ensure!(
            !spilled && (width <= expected || last_is_read),
            "row {}: it has {width} cells, but the header has {expected}; \
             a value that contains {:?} needs quotation marks",
            self.rows.number,
            char::from(self.header.separator),
        );
        Ok(())
    }

    fn text(&self, column: usize, max_chars: usize) -> Result<&str> {
        let cell = self.rows.cell(self.header.positions[column]);
        let fault = match str::from_utf8(cell).map(str::trim) {
            Err(_) => "is not UTF-8; save the file as \"CSV UTF-8\", \
                       or name its encoding, as in --encoding windows-1252"
                .into(),
            Ok(_) if rows::breaks(cell) => {
                "runs over several lines; remove the line break or the stray quotation mark".into()
            }
            Ok(text) => match text_fault(text, max_chars) {
                None => return Ok(text),
                Some(fault) => fault,
            },
        };
        Err(self.fault(column, format_args!("the cell {fault}")))
    }

    fn fault(&self, column: usize, what: std::fmt::Arguments<'_>) -> anyhow::Error {
        let (row, column) = (self.rows.number, COLUMNS[column]);
        anyhow!("row {row}, column {column}: {what}")
    }

    /// Reads on after a fault, so that one run shows what there is to fix.
    fn all_faults(&mut self, first: anyhow::Error) -> anyhow::Error {
        let mut faults = vec![first.to_string()];
        let ending = loop {
            match self.rows.advance() {
                Ok(true) => faults.extend(self.entry().err().map(|fault| fault.to_string())),
                Ok(false) => break None,
                Err(fatal) => break Some(fatal.to_string()),
            }
            if faults.len() == MAX_FAULTS {
                break Some("the rest of the file was not checked".into());
            }
        };
        faults.extend(ending);
        anyhow!(faults.join("\n"))
    }
}

impl<R: Read> Iterator for Catalogue<R> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Result<Entry>> {
        match self.rows.advance() {
            Ok(true) => Some(self.entry().map_err(|first| self.all_faults(first))),
            Ok(false) => None,
            Err(error) => Some(Err(error)),
        }
    }
}

impl Header {
    /// The header is the first row that names all four columns. That also settles the separator.
    fn find(head: &[u8]) -> Result<Self> {
        ensure!(!head.trim_ascii().is_empty(), "the file is empty");
        ensure!(
            !head.starts_with(b"PK\x03\x04") && !head.starts_with(b"\xd0\xcf\x11\xe0"),
            "this is a workbook or an archive, not CSV; save it as \"CSV UTF-8\""
        );
        let mut nearest = (0, COLUMNS.to_vec());
        for separator in SEPARATORS {
            let mut rows = Rows::new(head, separator);
            while rows.advance().unwrap_or(false) {
                let places = COLUMNS.map(|name| {
                    let named = |&at: &usize| is_heading(rows.cell(at), name);
                    (0..rows.width).filter(named).collect::<Vec<_>>()
                });
                let with = |count: fn(usize) -> bool| -> Vec<&str> {
                    let columns = COLUMNS.iter().zip(&places);
                    columns.filter(|c| count(c.1.len())).map(|c| *c.0).collect()
                };
                let (row, missing) = (rows.number, with(|count| count == 0));
                if missing.is_empty() {
                    if let Some(name) = with(|count| count > 1).first() {
                        bail!("row {row}: there is more than one {name} column");
                    }
                    return Ok(Self {
                        separator,
                        row,
                        width: rows.width,
                        positions: places.map(|found| found[0]),
                    });
                }
                if missing.len() < nearest.1.len() {
                    nearest = (row, missing);
                }
            }
        }
        match nearest {
            (0, _) => bail!("no header row names the columns sku, name, price and stock"),
            (row, missing) => bail!("row {row}: the header lacks {}", missing.join(", ")),
        }
    }
}

fn is_heading(cell: &[u8], name: &str) -> bool {
    str::from_utf8(cell).is_ok_and(|cell| cell.trim().trim_matches('"').eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: impl AsRef<[u8]>) -> Result<Vec<(String, String, i64, i64)>> {
        let flat =
            |Entry { sku, product, .. }| (sku, product.name, product.price_cents, product.stock);
        let catalogue = Catalogue::new(text.as_ref(), Currency::default(), None)?;
        catalogue.map(|entry| entry.map(flat)).collect()
    }

    #[test]
    fn saved_forms_read_like_the_clean_file() {
        let clean = [
            ("A1".into(), "Mug, 7\" tall".into(), 255, 1200),
            ("a1".into(), "Café".into(), 129_900, 0),
        ];
        for text in [
            "sku,name,price,stock\nA1,\"Mug, 7\"\" tall\",2.55,1200\na1,Café,1299,0",
            "SKU;Name;Price;Stock\r\nA1;Mug, 7\" tall;2,55;1.200\r\na1;Café;1.299,00;0\r\n",
            "stock\tprice\tname\tsku\r1200\t£2.55\tMug, 7\" tall\tA1\r0\t1,299.00\tCafé\ta1\r",
            "sep=;\nPrices, May;;;\n\n;;;\n sku ; name ; price ; stock\n\n\
             A1 ; Mug, 7\" tall ; 2,55 ; 1200;\n;;;\na1;Café;1299;0\n\n",
            "id|sku|name|notes|price|stock|\n1|A1|Mug, 7\" tall||2.55|1200|\n\
             2|a1|Café|\"two\nlines\"|1299|0|\n",
        ] {
            assert_eq!(read(text).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn faults_name_the_row_as_a_spreadsheet_shows_it() {
        for newline in ["\n", "\r\n", "\r"] {
            let text = "Title\n\nsku,name,price,stock,note\nA,x,1,1,\"a\nb\"\n\n\nB,y,0.555,1,\n\
                        C,z,1,1,\nD,,1,1,\n";
            assert_eq!(
                read(text.replace('\n', newline)).unwrap_err().to_string(),
                "row 7, column price: \"0.555\" is finer than GBP allows (2 decimal places)\n\
                 row 9, column name: the cell is empty"
            );
        }
    }

    #[test]
    fn damaged_files_are_refused_with_the_cause() {
        let refuses = |text: &[u8], cause: &str| {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error:?} lacks {cause:?}");
        };
        refuses(b"", "the file is empty");
        refuses(b"PK\x03\x04", "workbook");
        refuses(b"A,x,1,1\n", "no header row");
        refuses(b"sku;name;cost;stock\n", "row 1: the header lacks price");
        // What follows the four columns of a good header.
        let long = format!("\nA,\"{}", "x".repeat(2 << 20));
        let endings: [(&[u8], &str); 10] = [
            (b",note\nA,x,2,55,9,\n", "row 2: it has 6"),
            (b"\n5.01235E+12,x,1,1\n", "scientific"),
            (b",Price\n", "more than one price"),
            (b"\nA,x,2,55,9\n", "row 2: it has 5"),
            (b"\nA,x,2.55\n", "row 2, column stock"),
            (b"\nA,caf\xe9,1,1\n", "not UTF-8"),
            (b",note\nA,x,1,1,\nB,y,2,55,9,\n", "row 3: it has 6"),
            (b",note\nA,x,1,1,\"a\nB,y,1,1,\n", "row 2: a quotation mark"),
            (b"\nA,\"x,1,1\nB,y\",1,1\n", "row 2, column name"),
            (long.as_bytes(), "row 2: it is longer than 1 MiB"),
        ];
        for (ending, cause) in endings {
            refuses(&[b"sku,name,price,stock", ending].concat(), cause);
        }
    }
}
