# Definitions that the scripts in this directory share. They source it from the repository's root.

cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/tilework

# The Debian packages that the `mpi` feature builds against and runs on.
mpi_packages=(libclang-dev libopenmpi-dev openmpi-bin)

# Cargo arguments that select the crates with SIMD or unsafe code, and their integration tests.
kernel_packages=(--package={tilework-{simd,core,ops},gemm-pack,im2col,conv,fc,xnor-conv,lstm-mpi})
kernel_test_targets=(--test={conformance,math,popcount})
for main in crates/{tilework-{core,ops},gemm-pack,im2col,conv,fc,xnor-conv,lstm-mpi}/tests/*/main.rs; do
    kernel_test_targets+=("--test=$(basename "$(dirname "$main")")")
done

# Installs the Debian packages in the arguments, unless all of them are installed.
install_packages() {
    dpkg -s "$@" &>/dev/null || { apt-get update -qq && apt-get install -qq -y --no-install-recommends "$@"; }
}

# Puts a Rust toolchain for other targets on PATH, with the conda-forge package `$1` installed.
use_cross_toolchain() {
    # The newest version that conda-forge has. The library crates must compile on it.
    local version=1.96.0 subcommand=create
    local toolchain=$cache_directory/rust-$version
    [[ ! -d $toolchain/conda-meta ]] || subcommand=install
    compgen -G "$toolchain/conda-meta/$1-$version-*.json" >/dev/null ||
        micromamba "$subcommand" --yes --quiet --prefix "$toolchain" --channel conda-forge "rust=$version" "$1=$version"
    export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=target/cross CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
}
