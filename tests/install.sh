#!/usr/bin/env bash
# Installs the wheel, then the last commit by its git URL, outside the checkout, and uses each.
set -euo pipefail
checkout=$PWD
wheel=$(ls "$checkout"/dist/hangless-*-abi3-*.whl)
ls "$checkout"/dist/hangless-*.tar.gz
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cd "$elsewhere"
cp "$checkout/tests/rank/scripts/plain_script.py" .
export HANGLESS_DIR=$elsewhere/jobs

$UV venv --quiet --python "$checkout/.venv/uv/bin/python" venv
for source in "file://$wheel" "git+file://$checkout"; do
    echo "From $source"
    $INSTALL --python venv "torch==$TORCH" --reinstall-package hangless "hangless[demo] @ $source"
    ls venv/lib/python*/site-packages/hangless/py.typed
    ls venv/lib/python*/site-packages/hangless/cli/status/alerts.yml
    venv/bin/hangless demo
    venv/bin/python plain_script.py fork none "file://$(mktemp -u -p "$elsewhere")" | grep "rank 1 has 3"
done
