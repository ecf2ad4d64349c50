#!/bin/sh
# Installs what a target of the Makefile needs, and says what it changes. Usage: set_up.sh check|test|demo|packages PYTHON
set -eu
purpose=$1 python=$2
cache=${TEST_CACHE:-/var/tmp/condor_gpu_monitor-tests-$(id -u)}

# make_venv FOLDER PYTHON [EXTRA]
make_venv() {
    # A link leads to an environment that another checkout looks after.
    [ ! -L "$1" ] || return 0
    [ -x "$1/bin/pip" ] || "$2" -m venv "$1"
    if ! cmp -s setup.cfg "$1/installed.cfg"; then
        echo "Installing Python packages in $1"
        "$1/bin/python" -m pip install -q --upgrade pip setuptools
        "$1/bin/python" -m pip install -q -e ".[${3:-test}]"
        cp setup.cfg "$1/installed.cfg"
    fi
}

if [ "$purpose" = check ]; then
    make_venv .venv "$python"
    exit
fi

need_root() {
    [ "$(id -u)" = 0 ] || { echo "This needs root: $1" >&2 && exit 1; }
}

if [ "$purpose" = packages ]; then
    packages="ca-certificates python3-venv $(cat packaging/debian-packages.txt)"
else
    need_root "it starts real HTCondor pools, each in namespaces of its own."
    echo "This keeps virtual environments in the checkout, and up to 7 GB of images in $cache."
    echo "\`make clean\` removes both. HTCondor is installed only inside those images."
    packages="ca-certificates debian-archive-keyring debootstrap gcc git iproute2 libc6-dev python3-venv util-linux"
    [ "$purpose" = demo ] || packages="$packages $(cat tests/debian-packages.txt)"
fi
missing=
for package in $packages; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
if [ -n "$missing" ]; then
    need_root "it installs$missing"
    echo "Installing on this host, with their services neither started nor enabled:$missing"
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
        chmod 755 /usr/sbin/policy-rc.d
    fi
    apt-get update -qq || echo "Some package lists could not be updated; going on with the others."
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing > /dev/null
    for package in $missing; do
        case $package in prometheus*) rm -f "/etc/systemd/system/multi-user.target.wants/$package.service" ;; esac
    done
fi

if [ "$purpose" = packages ]; then
    make_venv .venv-packages "$(tests/find_python.sh 3.9)" packages
    exit
elif [ "$purpose" = demo ]; then
    make_venv .venv "$python"
    exit
fi
"$python" -m tests.support.images bare &
images=$!
make_venv .venv "$python"
make_venv .venv39 "$(tests/find_python.sh 3.9)"
if [ ! -x "$cache/opensearch/bin/opensearch" ]; then
    if command -v micromamba > /dev/null; then
        echo "Fetching OpenSearch and its Java (700 MB) into $cache"
        micromamba create -q -y -p "$cache/opensearch" -c conda-forge opensearch=3.5 openjdk=21
    else
        echo "Leaving out the tests against a real OpenSearch, since it takes micromamba to fetch one."
    fi
fi
wait $images
