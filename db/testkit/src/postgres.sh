#!/bin/sh
# Owns one cluster: $1 is PostgreSQL's bin directory, $2 the cluster's directory.
# Runs one command per line of input and answers with its exit status. Input ends when the
# parent does, however it dies, and then the cluster is stopped and deleted.
bin=$1
dir=$2
trap '"$bin/pg_ctl" -D "$dir/data" -m immediate stop >/dev/null 2>&1; rm -rf "$dir"' EXIT
trap exit HUP INT TERM PIPE

await_standby() {
    for _ in $(seq 1200); do
        "$bin/psql" -XAt -h "$dir" -p "$port" -U postgres \
            -c 'SELECT sync_state FROM pg_stat_replication' | grep -qx sync && return
        sleep 0.1
    done
    return 1
}

while read -r verb argument; do
    case $verb in
    init) "$bin/initdb" -D "$dir/data" -U postgres -A trust -E UTF8 --no-locale --no-sync ;;
    clone) "$bin/pg_basebackup" -D "$dir/data" -h 127.0.0.1 -p "$argument" -U postgres -R -N -c fast ;;
    start) port=$argument && "$bin/pg_ctl" -D "$dir/data" -w -t 120 -o "-p $port" start ;;
    await-standby) await_standby ;;
    promote) "$bin/pg_ctl" -D "$dir/data" -w -t 120 promote ;;
    stop) "$bin/pg_ctl" -D "$dir/data" -w -t 120 -m "$argument" stop ;;
    esac </dev/null >>"$dir/log" 2>&1
    echo $?
done
