# Sourced by the other scripts. Each step compares a stamp with what it would be built from, so
# that an up-to-date checkout starts no Python and no build tool.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
VENV=$ROOT/.venv
BUILD=$ROOT/build/native

say() { printf '%s\n' "$*" >&2; }
fail() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }

stamp() { cat "$VENV/stamps/$1" 2>/dev/null || true; }
write_stamp() { mkdir -p "$VENV/stamps" && printf '%s\n' "$2" >"$VENV/stamps/$1"; }

# Runs a command and shows its output only if it fails. It leaves the caller's input alone.
quietly() {
  local output
  output=$("$@" 2>&1 </dev/null) || { say "$output"; return 1; }
}

venv_pip() { PATH=$VENV/bin:$PATH "$VENV/bin/python" -m pip --disable-pip-version-check "$@"; }

# Two scripts started together take turns at setting up. Call it in a subshell, which unlocks.
lock() {
  mkdir -p "$ROOT/build"
  exec 9>"$ROOT/build/setup.lock"
  if have flock; then flock 9; fi
}

find_python() {
  local name
  for name in ${PYTHON:+"$PYTHON"} python3 python3.{14,13,12,11}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      printf '%s\n' "$name"
      return
    fi
    [[ -z ${PYTHON:-} ]] || break
  done
  fail "Python 3.11 or later is needed, but found" \
    "$("${PYTHON:-python3}" --version 2>/dev/null || echo none); set PYTHON to a newer one"
}

check_compiler() {
  local compiler=${CXX:-c++}
  have "${compiler%% *}" || { [[ -z ${CXX:-} ]] && { have g++ || have clang++; }; } ||
    fail "no C++ compiler ($compiler); install GCC 12 or later (apt install g++), or set CXX"
}

ensure_venv() {
  local python home
  home=$(stamp home)
  [[ $home == "$ROOT" && -x $VENV/bin/python ]] && return
  check_compiler
  python=$(find_python) || exit
  # Virtual environments and CMake caches hold absolute paths, so a moved checkout starts afresh.
  [[ -z $home ]] || rm -rf "$VENV" "$BUILD"
  say "Creating $VENV"
  quietly "$python" -m venv "$VENV" ||
    fail "cannot create a virtual environment (on Debian: apt install python3-venv)"
  write_stamp home "$ROOT"
}

# Prints a list from pyproject.toml, one item a line: `listed project dependencies`.
listed() {
  "$VENV/bin/python" -c '
import functools, sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(*functools.reduce(dict.get, sys.argv[2:], tomllib.load(file)), sep="\n")
' "$ROOT/pyproject.toml" "$@"
}

build_requirements() {
  # The committed _native.pyi spells its types as this release of pybind11 does.
  printf '%s\n' cmake ninja 'pybind11==3.1.*'
  listed build-system requires
}

run_requirements() { listed project dependencies; }

test_requirements() { listed project optional-dependencies test; }

# Installs what `GROUP_requirements` prints.
ensure_packages() {
  local group=$1 wanted requirement requirements install=(venv_pip install)
  wanted=$(cksum <"$ROOT/pyproject.toml")
  [[ $(stamp "$group") == "$wanted" ]] && return
  say "Installing the Python packages needed to $group"
  mapfile -t requirements < <("${group}_requirements")
  # The tests import a small part of these, and Python compiles that part when they do.
  [[ $group != test ]] || install+=(--no-compile)
  # The pinned torch goes first, before another package can pull in a different build of it.
  for requirement in "${requirements[@]}"; do
    [[ $requirement != torch==* ]] || quietly "${install[@]}" "$requirement" ||
      fail "cannot install $requirement"
  done
  quietly "${install[@]}" "${requirements[@]}" || fail "cannot install the Python packages"
  write_stamp "$group" "$wanted"
}

# Builds the native module and installs the package in editable mode.
ensure_core() {
  local wanted
  wanted=$(cd "$ROOT" && find CMakeLists.txt pyproject.toml cpp third_party -type f \
    -printf '%p %s %T@\n' | LC_ALL=C sort | cksum)
  [[ $(stamp core) == "$wanted" ]] && return
  check_compiler
  "$VENV/bin/python" -c '
import os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
    fail "Python's headers are missing (on Debian: apt install python3-dev)"
  say "Building the native core (a few minutes the first time)"
  SKBUILD_BUILD_DIR=$BUILD SKBUILD_BUILD_TARGETS=_native \
    quietly venv_pip install --no-build-isolation --no-deps --editable "$ROOT" ||
    fail "the build failed; the compiler's messages are above"
  write_stamp core "$wanted"
}

# `set_up GROUP...` makes the environment, installs those groups of packages and builds the core.
set_up() (
  lock
  ensure_venv
  ensure_packages build
  # Side by side. Nothing goes through the pipe, but unlike a background job it heeds Ctrl-C.
  for group in "$@"; do ensure_packages "$group"; done | ensure_core
)

# Installs whichever of these Debian packages are missing. It fails without apt or without root.
debian_packages() {
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ! have apt-get || ((EUID != 0)); then
    say "Cannot install ${missing[*]} without apt and root; going on with what is here"
    return 1
  fi
  say "Installing ${missing[*]}"
  [[ ${apt_is_updated:-} ]] || { quietly apt-get update && apt_is_updated=yes; }
  DEBIAN_FRONTEND=noninteractive quietly apt-get install -y --no-install-recommends "${missing[@]}"
}
