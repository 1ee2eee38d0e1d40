#!/bin/sh
# Installs the servers and the browser that tests run against, where apt and root allow it.
set -eu
PATH="$PATH:/usr/sbin"

missing=""
for pair in nginx:nginx redis-server:redis-server nats-server:nats-server chromium:chromium \
    node:nodejs npm:npm openssl:openssl git:git pg_ctlcluster:postgresql pgbouncer:pgbouncer; do
    command -v "${pair%%:*}" >/dev/null || missing="$missing ${pair##*:}"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing with apt:$missing"
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
else
    echo "Not installed, so their tests will skip:$missing"
fi
