//! `orders import`

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::Encoding;
use selvage::{db, fs::File, service::settings::Loader};

use super::{Database, decode, output::say, progress_bar, run_with};
use crate::{
    catalogue::{Catalogue, DecimalMark},
    settings::App,
    store::{ExistingStock, Imported, Rejected, Store, Unfinished},
};

#[derive(clap::Args)]
pub(super) struct Import {
    /// A CSV file with the columns sku, name, price and stock
    file: PathBuf,
    #[command(flatten)]
    database: Database,
    /// Also set the stock of products that already exist
    #[arg(long)]
    set_stock: bool,
    /// The file's decimal mark; needed only for numbers such as 1,299
    #[arg(long, value_name = "MARK")]
    decimal: Option<DecimalMark>,
    /// The file's encoding, such as windows-1252 [default: UTF-8, or its byte-order mark]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
}

fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label(label.as_bytes()).context("not a known encoding")
}

impl Import {
    pub(super) fn run(self, loader: Loader) -> Result<()> {
        run_with(self.database.apply(loader), |app| {
            self.import(app).map_err(|error| {
                let verdict = match error.downcast_ref().map(db::Error::kind) {
                    _ if error.is::<Rejected>() => {
                        "is partly loaded; correct it and import it again"
                    }
                    _ if error.is::<Unfinished>() => {
                        "is partly loaded; `orders serve` or the next import loads the rest"
                    }
                    Some(db::ErrorKind::CommitUnknown) => "may not have been loaded; run it again",
                    _ => "was not loaded, and nothing has changed",
                };
                anyhow!("{} {verdict}:\n{error:#}", self.file.display())
            })
        })
    }

    fn import(&self, app: &App) -> Result<()> {
        let file = File::open(&self.file)?;
        let bar = progress_bar(file.metadata()?.len(), "{bytes}/{total_bytes}")?;
        let text = decode(bar.wrap_read(file), self.encoding);
        let catalogue = Catalogue::new(text, app.currency, self.decimal)?;

        let existing = match self.set_stock {
            true => ExistingStock::Overwrite,
            false => ExistingStock::Keep,
        };
        let Imported { created, updated } = app.with_pool(|pool| {
            Store::open(pool.clone(), app.currency, Vec::new())?.import(catalogue, existing)
        })?;
        bar.finish_and_clear();

        let total = created + updated;
        ensure!(total > 0, "it has a header but no products");
        let note = match (updated, existing) {
            (1.., ExistingStock::Keep) => " (stock kept; --set-stock overwrites it)",
            _ => "",
        };
        say(format_args!(
            "imported {total} products: {created} new, {updated} updated{note}"
        ));
        Ok(())
    }
}
