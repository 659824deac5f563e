#!/bin/sh
# Writes the configuration folder of every container. The S3 key is generated on the first run, and only the
# S3 server and the Oregon region receive it.
set -eu
sunward init --topology /deploy/topology.toml --out /fleet "$@" >/dev/null
[ -e /s3/environment ] || cat >/s3/environment <<END
AWS_ACCESS_KEY_ID=oregon
AWS_SECRET_ACCESS_KEY=$(cat /proc/sys/kernel/random/uuid)
AWS_ENDPOINT=http://oregon-s3:8333
AWS_ALLOW_HTTP=true
END
cp /s3/environment /fleet/sites/oregon
chown -R sunward /fleet
chmod -R go= /fleet /s3
install -d -o sunward -m 700 /frankfurt-store
