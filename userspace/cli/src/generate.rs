//! `quicpath generate`: the files that go with an installed binary.

use anyhow::Result;
use clap::{Command, ValueEnum};
use clap_complete::Shell;
use clap_mangen::Man;

const UNIT: &str = include_str!("quicpath@.service");

#[derive(Clone, Copy, ValueEnum)]
enum File {
    Bash,
    Zsh,
    Fish,
    /// quicpath.1
    Man,
    /// quicpath@.service
    Systemd,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Which to print
    file: File,
}

pub(crate) fn run(args: &Args, mut command: Command) -> Result<()> {
    let shell = match args.file {
        File::Bash => Shell::Bash,
        File::Zsh => Shell::Zsh,
        File::Fish => Shell::Fish,
        File::Man => return crate::print(&man_page(command)?),
        File::Systemd => return crate::print(UNIT),
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "quicpath", &mut script);
    crate::print(str::from_utf8(&script)?)
}

/// One page, with a section for each command.
fn man_page(command: Command) -> Result<String> {
    let (mut command, mut page) = (command.disable_help_subcommand(true), Vec::new());
    command.build();
    let top = Man::new(command.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    top.render_options_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    for subcommand in command.get_subcommands() {
        let (man, mut parts) = (Man::new(subcommand.clone()), Vec::new());
        man.render_synopsis_section(&mut parts)?;
        man.render_description_section(&mut parts)?;
        man.render_options_section(&mut parts)?;
        if let Some(notes) = subcommand.get_after_long_help() {
            // Not filled, since it has tables.
            parts.extend(format!(".SH NOTES\n.nf\n{notes}.fi\n").bytes());
        }
        page += &format!(
            ".SH \"QUICPATH {}\"\n",
            subcommand.get_name().to_uppercase()
        );
        page += &String::from_utf8(parts)?.replace("\n.SH ", "\n.SS ");
    }
    Ok(page)
}
