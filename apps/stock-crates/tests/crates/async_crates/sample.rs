use tokio::runtime::Runtime;

/// Runs `future` on this thread, with tokio's sockets and timers. Cancellation drops it.
pub fn on_tokio<F: Future>(tokio: &Runtime, future: F) -> Result<F::Output, selvage::Cancelled> {
    selvage::cancel::check()?;
    let _context = tokio.enter();
    selvage::block_on(future)
}

pub fn fetch(tokio: &Runtime, client: &reqwest::Client, url: &str) -> anyhow::Result<String> {
    let call = async { client.get(url).send().await?.text().await };
    Ok(on_tokio(tokio, call)??)
}
