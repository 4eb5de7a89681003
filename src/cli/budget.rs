//! `tokentap budget`.

#[derive(Debug, clap::Args)]
pub struct BudgetArgs {}

pub fn run(_: BudgetArgs) -> Result<(), String> {
    Err("this command is not built yet".into())
}
