"""Makes stand-ins for the four public base images from this machine's files, so that nothing is pulled.

`stand_ins.py NAME` imports NAME-builder, NAME-runtime, NAME-postgres and NAME-proxy, each labelled
selvage.check=NAME. It needs Debian or Ubuntu, with the workspace's crates already fetched.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools import attempt, run

POSTGRES_USER = 999
# The public image starts as root and takes over whichever folder PGDATA names. This one has it ready.
POSTGRES_DATA = "/pgdata"
# The part of the public image's contract that compose.yaml uses.
POSTGRES_ENTRYPOINT = """#!/bin/sh -e
if [ ! -f "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" >/tmp/password
    initdb --no-sync --encoding=UTF8 --auth=scram-sha-256 --username="$POSTGRES_USER" --pwfile=/tmp/password
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
fi
exec "$@"
"""


class Root:
    """A root file system, written as a tar stream."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self.archive = archive
        self.seen: set[Path] = set()

    def copy(self, path: Path) -> None:
        """Copies one entry to the same place, with its parents and whatever its links lead to."""
        if path in self.seen or path == path.parent or not path.exists():
            return
        self.copy(path.parent)
        real = path.parent.resolve() / path.name
        if path.name != ".." and real not in self.seen:
            self.seen.add(real)
            self.archive.add(real, recursive=False, filter=readable)
            if real.is_symlink():
                self.copy(real.parent / real.readlink())
        self.seen.add(path)

    def copy_tree(self, folder: Path) -> None:
        for path in folder.rglob("*"):
            self.copy(path)

    def copy_programs(self, *programs: str | Path) -> None:
        """Copies programs or libraries, and the shared libraries that they load."""
        for program in programs:
            path = shutil.which(program) or str(program)
            assert Path(path).exists(), f"{program} is not installed"
            for needed in [path, *re.findall(r"(/\S+) \(0x", attempt("ldd", path).stdout)]:
                self.copy(Path(needed))

    def make(self, path: str, text: str | None = None, mode: int = 0o755, owner: int = 0) -> None:
        """Adds a file, or with no text a directory."""
        entry, data = tarfile.TarInfo(path.lstrip("/")), (text or "").encode()
        entry.type = tarfile.DIRTYPE if text is None else tarfile.REGTYPE
        entry.size, entry.mode, entry.uid, entry.gid = len(data), mode, owner, owner
        self.archive.addfile(entry, io.BytesIO(data))


def readable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.mode |= 0o555 if entry.isdir() else 0o444
    return entry


@contextmanager
def image(name: str, role: str, *instructions: str) -> Iterator[Root]:
    changes = [f"--change={line}" for line in (f"LABEL selvage.check={name}", *instructions)]
    with (
        subprocess.Popen(["docker", "import", *changes, "-", f"{name}-{role}"], stdin=subprocess.PIPE) as docker,
        tarfile.open(fileobj=docker.stdin, mode="w|", bufsize=1 << 16) as archive,
    ):
        root = Root(archive)
        root.make("/tmp", mode=0o1777)
        yield root
    assert docker.returncode == 0, f"cannot import the {role} image"


def builder(name: str) -> None:
    toolchain = Path(run("rustc", "--print", "sysroot"))
    cargo_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    with image(
        name,
        "builder",
        f"ENV PATH={toolchain}/bin:/usr/bin:/bin CARGO_HOME={cargo_home} CARGO_NET_OFFLINE=true",
        "ENV CARGO_PROFILE_DEV_DEBUG=false",
        # Keeps unpacked crates and build products out of the layers.
        f"VOLUME /tmp {cargo_home}/registry/src",
    ) as root:
        root.copy_programs("/bin/sh", "mkdir", "mv", "rm", "cc", "ar", "as", "ld")
        root.copy_programs(*(run("cc", f"-print-prog-name={part}") for part in ("cc1", "collect2", "lto-wrapper")))
        root.copy(Path(run("cc", "-print-file-name=liblto_plugin.so")))
        libgcc = f"libgcc-{run('cc', '-dumpversion')}-dev"
        for file in run("dpkg", "--listfiles", "libc6", "libc6-dev", "linux-libc-dev", libgcc).splitlines():
            if file.startswith("/") and not re.search(r"/share/|/gconv/|san\.", file):
                root.copy(Path(file))

        host = toolchain / "lib/rustlib" / run("rustc", "--print", "host-tuple")
        root.copy_programs(toolchain / "bin/cargo", toolchain / "bin/rustc", *host.glob("bin/rust-lld"))
        for folder in (host / "lib", host / "bin/gcc-ld", cargo_home / "registry/index", cargo_home / "registry/cache"):
            root.copy_tree(folder)
        # A mirror named here decides which registry folder cargo reads.
        root.copy(cargo_home / "config.toml")


def runtime(name: str) -> None:
    """Like the distroless image, it has libraries and no shell."""
    with image(name, "runtime") as root:
        root.copy_programs(*(run("cc", f"-print-file-name={library}") for library in ("libm.so.6", "libgcc_s.so.1")))


def postgres(name: str) -> None:
    home = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parents[1]
    with image(
        name,
        "postgres",
        f"ENV PATH={home}/bin",
        f"USER {POSTGRES_USER}",
        'ENTRYPOINT ["/entrypoint"]',
    ) as root:
        root.copy_programs("/bin/sh", *(home / "bin" / program for program in ("initdb", "postgres", "pg_isready")))
        root.copy_programs(*(home / "lib" / module for module in ("plpgsql.so", "dict_snowball.so")))
        for folder in (Path("/usr/share/postgresql", home.name), Path("/usr/share/zoneinfo")):
            root.copy_tree(folder)
        root.make("/etc/passwd", f"postgres:x:{POSTGRES_USER}:{POSTGRES_USER}::/tmp:/bin/sh\n")
        root.make("/entrypoint", POSTGRES_ENTRYPOINT)
        root.make("/var/run/postgresql", owner=POSTGRES_USER)
        root.make(POSTGRES_DATA, mode=0o700, owner=POSTGRES_USER)


def proxy(name: str) -> None:
    command = 'CMD ["/usr/sbin/haproxy", "-W", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]'
    with image(name, "proxy", "USER 99", command) as root:
        root.copy_programs("/usr/sbin/haproxy", run("cc", "-print-file-name=libgcc_s.so.1"))


if __name__ == "__main__":
    for make in (builder, runtime, postgres, proxy):
        make(sys.argv[1])
