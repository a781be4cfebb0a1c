//! With the `cuda` feature, compiles the kernels for compute capabilities 8.0 and 9.0.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=cuda");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    let nvcc = env::var_os("CUDA_HOME").map_or("nvcc".into(), |home| Path::new(&home).join("bin/nvcc"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("kernels.fatbin");
    let output = Command::new(&nvcc)
        .args(["--fatbin", "-std=c++17", "-O3", "-lineinfo", "cuda/kernels.cu"])
        .args([80, 90].map(|arch| format!("-gencode=arch=compute_{arch},code=sm_{arch}")))
        .args(["-Xptxas=--warn-on-spills,--warn-on-local-memory-usage", "-o"])
        .arg(out)
        .output();
    match output {
        Ok(output) => {
            for line in String::from_utf8_lossy(&output.stderr).lines() {
                println!("cargo::warning={line}");
            }
            if !output.status.success() {
                println!("cargo::error=nvcc failed ({})", output.status);
            }
        }
        Err(error) => println!(
            "cargo::error=cannot run {}: {error}. The cuda feature needs the CUDA 13 toolkit; set CUDA_HOME to its folder",
            nvcc.display()
        ),
    }
}
