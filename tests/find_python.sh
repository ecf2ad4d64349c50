#!/bin/sh
# Prints the path of a Python of this version, which it fetches into the tests' cache if need be. Usage: find_python.sh 3.9
set -eu
version=$1
cache=${TEST_CACHE:-/var/tmp/condor_gpu_monitor-tests-$(id -u)}

for candidate in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python "$cache/python$version/bin/python" \
    "$cache/uv/cpython-$version".*/bin/"python$version" "$(command -v "python$version")"; do
    "$candidate" -c 'import ensurepip' 2> /dev/null && echo "$candidate" && exit
done
echo "Fetching Python $version into $cache" >&2
if command -v micromamba > /dev/null; then
    micromamba create -q -y -p "$cache/python$version" -c conda-forge "python=$version" >&2
    echo "$cache/python$version/bin/python"
else
    python3 -m venv "$cache/uv-venv" && "$cache/uv-venv/bin/pip" install -q uv >&2
    UV_PYTHON_INSTALL_DIR=$cache/uv "$cache/uv-venv/bin/uv" python install --no-bin --no-cache "$version" >&2
    ls -d "$cache/uv/cpython-$version".*/bin/"python$version" | head -n 1
fi
