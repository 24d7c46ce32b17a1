use tokio::runtime::{Runtime, RuntimeFlavor};

/// Runs `future` on this thread, with tokio's sockets and timers. Cancellation drops it.
pub fn on_tokio<F: Future>(tokio: &Runtime, future: F) -> Result<F::Output, selvage::Cancelled> {
    // Nothing would watch the sockets and timers of a current-thread runtime.
    let has_threads = tokio.handle().runtime_flavor() == RuntimeFlavor::MultiThread;
    assert!(has_threads, "on_tokio needs a multi-thread tokio runtime");
    selvage::cancel::check()?;
    let _context = tokio.enter();
    selvage::block_on(future)
}

pub fn fetch(tokio: &Runtime, client: &reqwest::Client, url: &str) -> anyhow::Result<String> {
    let call = async { client.get(url).send().await?.text().await };
    Ok(on_tokio(tokio, call)??)
}
