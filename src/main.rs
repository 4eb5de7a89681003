fn main() -> std::process::ExitCode {
    tokentap::main()
}
