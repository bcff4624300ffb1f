#!/usr/bin/env bash
# Installs those of Redis, PostgreSQL and NATS that are missing. The tests start their own.
set -euo pipefail

missing=()
command -v redis-server > /dev/null || missing+=(redis-server)
command -v nats-server > /dev/null || [[ -x /usr/sbin/nats-server ]] || missing+=(nats-server)
command -v initdb > /dev/null || compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null \
    || missing+=(postgresql)

if ((${#missing[@]})); then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi
