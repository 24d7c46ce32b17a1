//! How many carriers a process should have.

use std::fs::read_to_string;
use std::path::Path;

/// The processors that this process may run on, or its cgroup's quota, rounded up, if that is less.
///
/// `std::thread::available_parallelism` rounds the quota down, which would leave a third of a
/// 1.5-processor container unused.
pub(super) fn available() -> usize {
    let allowed = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    quota(Path::new("/sys/fs/cgroup"), &groups)
        .unwrap_or(allowed)
        .min(allowed)
        .max(1)
}

/// The tightest quota on the process's control groups and their ancestors.
fn quota(mount: &Path, groups: &str) -> Option<usize> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let read = |directory: &Path, file| read_to_string(directory.join(file)).ok();
        let limit = |group: &Path| {
            let text = if controllers.is_empty() {
                read(&mount.join(group), "cpu.max")?
            } else {
                controllers.split(',').find(|&name| name == "cpu")?;
                let directory = mount.join("cpu").join(group);
                read(&directory, "cpu.cfs_quota_us")?
                    + " "
                    + &read(&directory, "cpu.cfs_period_us")?
            };
            // No quota reads as "max" or -1.
            let mut numbers = text.split_whitespace().map(str::parse::<usize>);
            Some(numbers.next()?.ok()?.div_ceil(numbers.next()?.ok()?.max(1)))
        };
        Path::new(path.trim_start_matches('/'))
            .ancestors()
            .filter_map(limit)
            .min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota_of(groups: &str, files: &[(&str, &str)]) -> Option<usize> {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        quota(mount.path(), groups)
    }

    #[test]
    fn the_quota_rounds_up_and_the_tightest_ancestor_wins() {
        assert_eq!(
            quota_of("0::/\n", &[("cpu.max", "150000 100000\n")]),
            Some(2)
        );
        assert_eq!(quota_of("0::/\n", &[("cpu.max", "max 100000\n")]), None);
        let nested = [
            ("a/cpu.max", "50000 100000\n"),
            ("a/b/cpu.max", "400000 100000\n"),
        ];
        assert_eq!(quota_of("0::/a/b\n", &nested), Some(1));
    }

    #[test]
    fn version_one_groups_count_too() {
        let files = |quota| {
            [
                ("cpu/cpu.cfs_quota_us", quota),
                ("cpu/cpu.cfs_period_us", "100000\n"),
            ]
        };
        let groups = "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n";
        assert_eq!(quota_of(groups, &files("250000\n")), Some(3));
        assert_eq!(quota_of(groups, &files("-1\n")), None);
    }
}
