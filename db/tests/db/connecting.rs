//! Passwords, TLS and Unix sockets, against private servers.

use std::io::{Read, Write};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use selvage_db::redact;
use selvage_testkit::Cluster;

use crate::support::*;

#[test]
fn passwords_work_and_are_never_shown() {
    let hba = "local all postgres trust\n\
               host all scram 127.0.0.1/32 scram-sha-256\n\
               host all legacy 127.0.0.1/32 md5\n\
               host all plain 127.0.0.1/32 password\n";
    let cluster = Cluster::builder().hba(hba).start();
    cluster.psql(
        "CREATE USER scram PASSWORD 'hünter2/@'; CREATE USER plain PASSWORD 'hünter2/@';
         SET password_encryption = md5; CREATE USER legacy PASSWORD 'hünter2/@'",
    );
    let port = cluster.port();
    run(|| {
        let connect = |login: &str| {
            patient().connect(&format!("postgres://{login}@127.0.0.1:{port}/postgres"))
        };
        for user in ["scram", "legacy", "plain"] {
            let pool = connect(&format!("{user}:hünter2%2F%40"))?;
            assert_eq!(pool.fetch_one::<String>("SELECT current_user", ())?, user);
            let wrong = connect(&format!("{user}:hünter2"));
            let error = fails(wrong, Connect, &["password", user]);
            assert_eq!(error.sqlstate(), Some("28P01"));
            assert!(!format!("{pool:?} {error} {error:?}").contains("nter2"));
            if std::env::var_os("PGPASSWORD").is_none() {
                fails(connect(user), Connect, &["PGPASSWORD"]);
            }
        }

        let directory = cluster.socket_dir().display();
        let socket = format!("postgresql://postgres@/postgres?host={directory}&port={port}");
        let settings = "application_name=till&options=-c%20work_mem%3D9MB";
        let pool = patient().connect(&format!("{socket}&{settings}"))?;
        let sql = "SELECT inet_client_addr() IS NULL, current_setting('application_name'), current_setting('work_mem')";
        let session: (bool, String, String) = pool.fetch_one(sql, ())?;
        assert_eq!(session, (true, "till".into(), "9MB".into()));
        crate::cancellation::cancel_a_sleep(&pool)?;
        for (url, word) in [
            (socket + "&dbname=nope", "nope"),
            (cluster.url() + "?sslmode=require", "requires TLS"),
        ] {
            fails(patient().connect(&url), Connect, &[word]);
        }
        Ok(())
    });
}

#[test]
fn redaction_hides_every_spelling() {
    for (url, shown) in [
        ("postgres://a:p@s/s@h/db", "postgres://a:***@h/db"),
        (
            "postgres://a@h:5/db?password=x&sslmode=require",
            "postgres://a@h:5/db?password=***&sslmode=require",
        ),
        ("host=h password=x", "host=h password=***"),
        ("sqlite://shop.db", "sqlite://shop.db"),
    ] {
        assert_eq!(redact(url), shown);
    }
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate for `name` and its key.
fn issue(name: &str, issuer: &CertifiedIssuer<KeyPair>) -> (String, String) {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    let key = KeyPair::generate().unwrap();
    let certificate = params.signed_by(&key, issuer).unwrap();
    (certificate.pem(), key.serialize_pem())
}

#[test]
fn each_sslmode_checks_what_libpq_does() {
    let (ours, theirs) = (authority("ours"), authority("theirs"));
    let (server, client) = (issue("localhost", &ours), issue("holder", &ours));
    let hba = "local all postgres trust\n\
               host all postgres 127.0.0.1/32 trust\n\
               hostssl all sealed 127.0.0.1/32 trust\n\
               hostnossl all bare 127.0.0.1/32 trust\n\
               hostssl all holder 127.0.0.1/32 cert\n";
    let builder = Cluster::builder()
        .hba(hba)
        .setting("ssl", "on")
        .setting("ssl_ca_file", "ca.crt");
    let cluster = builder
        .file("server.crt", server.0)
        .file("server.key", server.1)
        .file("ca.crt", ours.pem())
        .start();
    cluster.psql("CREATE USER sealed; CREATE USER bare; CREATE USER holder");
    let files = tempfile::tempdir().unwrap();
    for (name, pem) in [
        ("ours", ours.pem()),
        ("theirs", theirs.pem()),
        ("cert", client.0),
        ("key", client.1),
    ] {
        std::fs::write(files.path().join(name), pem).unwrap();
    }

    run(|| {
        let connect = |login: &str, query: &str| {
            let query = query.replace('~', &files.path().to_string_lossy());
            patient().connect(&format!(
                "postgres://{login}:{}/postgres?sslmode={query}",
                cluster.port()
            ))
        };
        // The server's certificate is for its name, not its address.
        let (by_address, by_name) = ("postgres@127.0.0.1", "postgres@localhost");
        let (holder, refused) = ("holder@127.0.0.1", Err("certificate"));
        for (login, query, expected) in [
            (by_address, "disable", Ok(false)),
            (by_address, "allow", Ok(false)),
            ("sealed@127.0.0.1", "allow", Ok(true)),
            ("sealed@127.0.0.1", "disable", Err("pg_hba.conf")),
            (by_address, "prefer", Ok(true)),
            ("bare@127.0.0.1", "prefer", Ok(false)),
            ("bare@127.0.0.1", "require", Err("pg_hba.conf")),
            (by_address, "require", Ok(true)),
            (by_address, "require&sslrootcert=~/theirs", refused),
            (by_address, "verify-ca&sslrootcert=~/ours", Ok(true)),
            (by_address, "verify-ca&sslrootcert=~/theirs", refused),
            (by_address, "verify-ca&sslrootcert=~/absent", Err("absent")),
            (by_address, "verify-full&sslrootcert=~/ours", refused),
            (by_name, "verify-full&sslrootcert=~/ours", Ok(true)),
            (by_name, "verify-full&sslrootcert=~/theirs", refused),
            (by_name, "verify-full", refused),
            (holder, "require&sslcert=~/cert&sslkey=~/key", Ok(true)),
            (holder, "require", refused),
        ] {
            let sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
            let encrypted = connect(login, query).and_then(|pool| pool.fetch_one::<bool>(sql, ()));
            match expected {
                Ok(expected) => assert_eq!(encrypted?, expected, "{login} {query}"),
                Err(word) => drop(fails(encrypted, Connect, &[word])),
            }
        }
        let pool = connect("sealed@localhost", "verify-full&sslrootcert=~/ours")?;
        crate::queries::batches_can_be_huge_in_both_directions(&pool, "")?;
        crate::cancellation::cancel_a_sleep(&pool)
    });
}

#[test]
fn a_server_that_is_not_postgres_is_a_clear_error() {
    let http = &b"HTTP/1.1 400 Bad Request\r\n\r\n"[..];
    for (mode, answer, words) in [
        ("prefer", http, "like PostgreSQL"),
        ("disable", http, "like PostgreSQL"),
        ("disable", b"", "did not accept a connection"),
    ] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let url = format!("postgres://ada@{address}/shop?sslmode={mode}");
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(answer).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        let limit = if answer.is_empty() { ms(100) } else { PATIENT };
        let builder = patient().connect_timeout(limit);
        fails(builder.connect(&url), Connect, &[words]);
    }
}

#[test]
fn a_password_can_come_from_a_file_or_a_callback() {
    use std::os::unix::fs::PermissionsExt;

    let hba = "local all postgres trust\nhost all ada 127.0.0.1/32 scram-sha-256\n";
    let cluster = Cluster::builder().hba(hba).start();
    cluster.psql("CREATE USER ada PASSWORD 'a:b'");
    let (port, file) = (cluster.port(), tempfile::NamedTempFile::new().unwrap());
    let url = format!("postgres://ada@127.0.0.1:{port}/postgres");
    run(|| {
        let lines = format!("*:1:*:ada:wrong\n127.0.0.1:{port}:*:ada:a\\:b\n");
        std::fs::write(&file, lines)?;
        let from_file = format!("{url}?passfile={}", file.path().display());
        // PGPASSWORD would come first.
        let found = patient().connect(&from_file).is_ok();
        assert_eq!(found, selvage_testkit::psql(&from_file, "SELECT").is_ok());
        if std::env::var_os("PGPASSWORD").is_none() {
            assert!(found);
            std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644))?;
            fails(patient().connect(&from_file), Connect, &["chmod"]);
        }

        std::fs::write(&file, "a:b")?;
        let path = file.path().to_owned();
        let rotating = patient().password(move |host, asked| {
            assert_eq!((host, asked), ("127.0.0.1", port));
            Ok(std::fs::read_to_string(&path)?)
        });
        let pool = rotating.clone().connect(&url)?;
        let _first = pool.acquire()?;
        cluster.psql("ALTER USER ada PASSWORD 'new'");
        std::fs::write(&file, "new")?;
        pool.acquire_nested()?.execute("SELECT 1", ())?;
        std::fs::remove_file(&file)?;
        fails(rotating.connect(&url), Connect, &["password callback"]);
        Ok(())
    });
}
