fn main() {
    // Node unloads an addon with the last worker thread that used it, but the guards' thread runs on.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
