//! Certificates that are made as PostgreSQL's manual shows, and channel binding.

use std::path::Path;
use std::process::Command;

use selvage_testkit::Cluster;

use crate::support::*;

/// Makes, in `folder`, a `NAME.crt` and `NAME.key` for each kind of certificate.
const MAKE: &str = r#"
self() { openssl req -new -x509 -days 30 -nodes -text -out $1.crt -keyout $1.key -subj /CN=$2; }
sign() {
    name=$1 subject=$2 issuer=$3 && shift 3
    openssl req -new -nodes -text -out $name.csr -keyout $name.key -subj /CN=$subject
    openssl x509 -req -in $name.csr -text -days 30 -CA $issuer.crt -CAkey $issuer.key \
        -CAcreateserial -out $name.crt "$@"
}
echo basicConstraints=critical,CA:true > ca.cnf
echo subjectAltName=DNS:elsewhere > other.cnf
self own localhost
self root root
self stranger root
sign direct localhost root -sha384
sign middle middle root -extfile ca.cnf
sign below localhost middle && cat middle.crt >> below.crt
sign holder postgres root
sign forged localhost holder && cat holder.crt >> forged.crt
sign expired localhost root -days -1
sign elsewhere localhost root -extfile other.cnf
"#;

fn start(folder: &Path, name: &str, protocol: &str) -> Cluster {
    let read = |file: &str| std::fs::read(folder.join(file)).unwrap();
    let hba = "local all postgres trust\n\
               hostssl template1 postgres 127.0.0.1/32 cert\n\
               host all postgres 127.0.0.1/32 trust\n\
               host all clear 127.0.0.1/32 password\n\
               host all scram 127.0.0.1/32 scram-sha-256\n";
    (Cluster::builder().hba(hba).setting("ssl", "on"))
        .setting("ssl_ca_file", "root.crt")
        .setting("ssl_max_protocol_version", protocol)
        .file("root.crt", read("root.crt"))
        .file("server.crt", read(&format!("{name}.crt")))
        .file("server.key", read(&format!("{name}.key")))
        .start()
}

/// Whether the session is encrypted, or `None` if there is none. libpq must agree.
#[track_caller]
fn encrypted(url: &str) -> Option<bool> {
    let sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let ours = patient().connect(url).and_then(|p| p.fetch_one(sql, ()));
    let theirs = selvage_testkit::psql(url, sql).map(|answer| answer == "t");
    assert_eq!(
        ours.as_ref().ok(),
        theirs.as_ref().ok(),
        "{url}: {ours:?}, {theirs:?}"
    );
    ours.ok()
}

#[test]
fn the_manuals_certificates_get_the_verdicts_that_libpq_gives() {
    let folder = tempfile::tempdir().unwrap();
    let mut make = Command::new("sh");
    let made = make.args(["-ec", MAKE]).current_dir(&folder).output();
    assert!(made.as_ref().unwrap().status.success(), "{made:?}");
    let files = folder.path().display();

    // Whether each is from its root, and whether it is for `localhost`.
    for (name, protocol, root, trusted, named) in [
        ("own", "TLSv1.3", "own", true, true),
        ("direct", "TLSv1.2", "root", true, true),
        ("below", "TLSv1.3", "root", true, true),
        ("forged", "TLSv1.3", "root", false, false),
        ("expired", "TLSv1.3", "root", false, false),
        ("elsewhere", "TLSv1.3", "root", true, false),
    ] {
        let cluster = start(folder.path(), name, protocol);
        cluster.psql("CREATE USER scram PASSWORD 'pw'; CREATE USER clear PASSWORD 'pw'");
        let port = cluster.port();
        let url = |login: &str, query: &str| format!("postgres://{login}:{port}/postgres?{query}");
        let verified = |host, mode, root| {
            let query = format!("sslmode=verify-{mode}&sslrootcert={files}/{root}.crt");
            encrypted(&url(&format!("postgres@{host}"), &query)).is_some()
        };
        run(|| {
            assert_eq!(
                encrypted(&url("postgres@localhost", "sslmode=prefer")),
                Some(true)
            );
            assert_eq!(verified("127.0.0.1", "ca", root), trusted, "{name}");
            assert_eq!(verified("localhost", "full", root), named, "{name}");
            assert!(
                !verified("127.0.0.1", "full", root) && !verified("localhost", "ca", "stranger")
            );

            let holder = format!("sslcert={files}/holder.crt&sslkey={files}/holder.key");
            let by_certificate = url("postgres@localhost", &format!("dbname=template1&{holder}"));
            assert_eq!(encrypted(&by_certificate), Some(true));

            let bound = |login, query| encrypted(&url(login, query));
            let (scram, required) = ("scram:pw@localhost", "channel_binding=require");
            assert_eq!(bound(scram, required), Some(true));
            assert_eq!(bound(scram, "channel_binding=disable"), Some(true));
            assert_eq!(
                bound(scram, "channel_binding=require&sslmode=disable"),
                None
            );
            assert_eq!(bound("clear:pw@localhost", required), None);
            assert_eq!(bound("postgres@localhost", required), None);
            Ok(())
        });
    }
}
