#!/bin/sh
# Owns one PgBouncer: $1 is the directory of its program, $2 the directory of its settings.
# It takes commands, answers and cleans up as postgres.sh does.
bin=$1
dir=$2
pid=
trap '[ -z "$pid" ] || kill -KILL "$pid"; rm -rf "$dir"' EXIT
trap exit HUP INT TERM PIPE

configure() {
    { cat "$dir/settings" && echo "listen_port = $1"; } >"$dir/pgbouncer.ini"
}

start() {
    configure "$1"
    "$bin/pgbouncer" "$dir/pgbouncer.ini" &
    pid=$!
    until grep -q 'process up' "$dir/log"; do
        kill -0 "$pid" || { pid= && return 1; }
        sleep 0.05
    done
}

while read -r verb argument; do
    case $verb in
    start) start "$argument" ;;
    reload) configure "$argument" && kill -HUP "$pid" ;;
    esac </dev/null >>"$dir/log" 2>&1
    echo $?
done
