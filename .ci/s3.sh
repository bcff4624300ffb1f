# Source this to start SeaweedFS, a real S3 server, for the tests. It listens on loopback only,
# and ends with the shell. Unless `weed` is on the PATH, micromamba installs it.

s3_dir=$(mktemp -d)
trap '[[ -z ${s3_pid:-} ]] || kill -9 "$s3_pid" || true; rm -rf "$s3_dir"' EXIT

if ! s3_weed=$(command -v weed); then
    micromamba create --quiet --yes --prefix "$s3_dir/env" --channel conda-forge seaweedfs=4.18
    s3_weed=$s3_dir/env/bin/weed
fi

read -r -a s3_ports < <(python3 -c '
import socket
free = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
print(*[each.getsockname()[1] for each in free])')

mkdir "$s3_dir/data"
cat > "$s3_dir/users.json" <<'END'
{"identities": [{
    "name": "test",
    "credentials": [{"accessKey": "test", "secretKey": "not-a-real-secret"}],
    "actions": ["Admin", "List", "Read", "Write"]
}]}
END

"$s3_weed" server -dir="$s3_dir/data" -ip=127.0.0.1 -ip.bind=127.0.0.1 \
    -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=64 -volume.max=64 \
    -master.port="${s3_ports[0]}" -master.port.grpc="${s3_ports[1]}" \
    -volume.port="${s3_ports[2]}" -volume.port.grpc="${s3_ports[3]}" \
    -filer.port="${s3_ports[4]}" -filer.port.grpc="${s3_ports[5]}" \
    -s3 -s3.port="${s3_ports[6]}" -s3.port.grpc="${s3_ports[7]}" -s3.port.iceberg=0 \
    -filer.localSocket="$s3_dir/filer.sock" -s3.localSocket="$s3_dir/s3.sock" \
    -s3.config="$s3_dir/users.json" > "$s3_dir/log" 2>&1 &
s3_pid=$!

s3_deadline=$((SECONDS + 90))
until (exec 3<> "/dev/tcp/127.0.0.1/${s3_ports[6]}") 2> /dev/null; do
    if ((SECONDS > s3_deadline)) || ! kill -0 "$s3_pid" 2> /dev/null; then
        cat "$s3_dir/log"
        exit 1
    fi
    sleep 0.2
done

export AIODATASET_TEST_S3=http://127.0.0.1:${s3_ports[6]}
