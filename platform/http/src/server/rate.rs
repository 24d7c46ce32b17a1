//! Rate limits by key or by address, with a token bucket for each.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::StatusCode;
use selvage_runtime::lowlevel::lock;
use selvage_runtime::time;
use selvage_structured::TokenBucket;

use crate::Problem;

const SHARDS: usize = 16;
const FIRST_SWEEP: usize = 64;

/// A steady rate of requests, and the burst allowed after a rest; see [`KeyedRateLimiter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct RateLimit {
    interval: Duration,
    burst: u32,
    exempt_local: bool,
}

impl RateLimit {
    /// So many requests a second, in bursts of as many.
    ///
    /// # Panics
    /// If `requests` is zero.
    #[track_caller]
    pub fn per_second(requests: u32) -> Self {
        Self::per(1, requests)
    }

    /// So many requests a minute, in bursts of as many.
    ///
    /// # Panics
    /// If `requests` is zero.
    #[track_caller]
    pub fn per_minute(requests: u32) -> Self {
        Self::per(60, requests)
    }

    #[track_caller]
    fn per(seconds: u64, requests: u32) -> Self {
        assert!(requests > 0, "a rate limit must allow at least one request");
        Self {
            interval: Duration::from_secs(seconds) / requests,
            burst: requests,
            exempt_local: false,
        }
    }

    /// Sets how many requests may come at once. The least is one.
    pub fn burst(mut self, requests: u32) -> Self {
        self.burst = requests.max(1);
        self
    }

    /// Leaves loopback, private, shared (100.64/10) and link-local addresses unlimited by the
    /// server. Such a peer is usually a proxy that speaks for many clients.
    pub fn exempt_local(mut self) -> Self {
        self.exempt_local = true;
        self
    }
}

/// A rate limit for each of any number of keys, such as API keys. Use it in middleware; the server
/// has its own for addresses. A key that has rested is forgotten.
///
/// ```
/// # mod selvage { pub use selvage_http as http; }
/// use selvage::http::{RateLimit, KeyedRateLimiter};
///
/// let logins = KeyedRateLimiter::new(RateLimit::per_minute(1));
/// assert!(logins.check("ada").is_ok());
/// assert_eq!(logins.check("ada").unwrap_err().status(), 429);
/// assert!(logins.check("grace").is_ok());
/// ```
#[derive(derive_more::Debug)]
#[debug("KeyedRateLimiter {{ limit: {limit:?}, .. }}")]
pub struct KeyedRateLimiter {
    limit: RateLimit,
    hasher: RandomState,
    shards: [Mutex<Shard>; SHARDS],
}

#[derive(Default)]
struct Shard {
    buckets: HashMap<u64, Arc<TokenBucket>>,
    sweep_at: usize,
}

impl KeyedRateLimiter {
    /// A limiter under which every key starts with a full burst.
    pub fn new(limit: RateLimit) -> Self {
        Self {
            limit,
            hasher: RandomState::new(),
            shards: Default::default(),
        }
    }

    /// Counts one request for `key`. Never parks.
    ///
    /// # Errors
    /// A 429 with `Retry-After` if the key is over its limit. That request is not counted.
    pub fn check(&self, key: impl Hash) -> Result<(), Problem> {
        take(&self.bucket(key), time::now())
    }

    pub(super) fn bucket_for(&self, address: IpAddr) -> Option<Arc<TokenBucket>> {
        let (is_local, network) = match address.to_canonical() {
            IpAddr::V4(ip) => {
                let is_shared = matches!(ip.octets(), [100, 64..128, ..]);
                let is_local = ip.is_loopback() || ip.is_private() || ip.is_link_local();
                (is_local || is_shared, (4, u128::from(ip.to_bits())))
            }
            // One subscriber commonly holds a whole /64.
            IpAddr::V6(ip) => {
                let is_local =
                    ip.is_loopback() || ip.is_unique_local() || ip.is_unicast_link_local();
                (is_local, (6, ip.to_bits() >> 64))
            }
        };
        (!(is_local && self.limit.exempt_local)).then(|| self.bucket(network))
    }

    fn bucket(&self, key: impl Hash) -> Arc<TokenBucket> {
        let key = self.hasher.hash_one(key);
        let mut shard = lock(&self.shards[key as usize % SHARDS]);
        if shard.buckets.len() >= shard.sweep_at {
            let now = time::now();
            shard
                .buckets
                .retain(|_, bucket| Arc::strong_count(bucket) > 1 || !bucket.is_full(now));
            shard.sweep_at = FIRST_SWEEP.max(shard.buckets.len() * 2);
        }
        let full = || Arc::new(TokenBucket::new(self.limit.interval, self.limit.burst));
        shard.buckets.entry(key).or_insert_with(full).clone()
    }
}

/// Counts one request. A connection keeps its bucket, so its requests take no lock.
#[inline]
pub(super) fn take(bucket: &TokenBucket, now: Instant) -> Result<(), Problem> {
    bucket.try_take(now).map_err(|wait| {
        Problem::new(StatusCode::TOO_MANY_REQUESTS, "rate-limited").with_retry_after(wait)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_share_a_bucket_by_subscriber() {
        let limiter = KeyedRateLimiter::new(RateLimit::per_second(1).exempt_local());
        let bucket = |address: &str| limiter.bucket_for(address.parse().unwrap());
        let same = |a, b| Arc::ptr_eq(&bucket(a).unwrap(), &bucket(b).unwrap());
        assert!(same("2001:db8::1", "2001:db8::2"));
        assert!(!same("2001:db8::1", "2001:db8:0:1::1"));
        assert!(same("192.0.2.1", "::ffff:192.0.2.1"));
        assert!(!same("192.0.2.1", "192.0.2.2"));
        for local in [
            "127.0.0.1",
            "10.1.2.3",
            "100.64.0.1",
            "::1",
            "fd00::1",
            "::ffff:10.0.0.1",
        ] {
            assert!(bucket(local).is_none(), "{local}");
        }
    }

    #[test]
    fn rested_keys_are_forgotten() {
        selvage_runtime::testing::run(|| {
            let limiter = KeyedRateLimiter::new(RateLimit::per_second(1));
            for key in 0..20_000 {
                limiter.check(key)?;
                time::sleep(Duration::from_millis(100))?;
            }
            let kept: usize = limiter
                .shards
                .iter()
                .map(|shard| lock(shard).buckets.len())
                .sum();
            assert!(kept <= SHARDS * FIRST_SWEEP, "{kept}");
            Ok(())
        })
        .unwrap();
    }
}
