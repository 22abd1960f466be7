//! `cargo xtask ports`: moves published crates to quicpath by one line each, and runs them in a lab.
//!
//! `tests/ports/Cargo.toml` lists them. Their code is only ever in the target folder.

use std::{
    collections::BTreeMap,
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::{Host, Lab, Process, Profile, Quicpath, Site, Stats, output};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    cargo::{self, WORKSPACE},
    command::complete,
    packages::{self, Purpose},
    peers, root,
};

/// A port needs more than this share of its packets on AF_XDP, in each direction.
const LEAST_PERCENT: f64 = 95.0;
/// Two terms of a lease, so that the packets which renew it are counted.
const MEASURED_TIME: Duration = Duration::from_secs(8);
/// The counters of the fast and the slow path, in and then out.
const PATHS: [[&str; 2]; 2] = [["rx_xsk", "rx_socket"], ["tx_ring", "tx_socket"]];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the crates that have one of these words in their name
    filters: Vec<String>,

    /// The part that needs root, with the plan in this file.
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

/// An entry of the list, which explains the fields.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Port {
    file: String,
    line: usize,
    old: String,
    new: String,
    #[serde(default)]
    features: Vec<String>,
    #[serde(default)]
    tests: Vec<String>,
    #[serde(default)]
    skip: Vec<String>,
    listen: String,
    server: String,
    unpatched_server: Option<String>,
    client: String,
    own_client: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Crate {
    name: String,
    version: String,
    /// The changed copy.
    folder: PathBuf,
    port: Port,
    test_programs: Vec<PathBuf>,
}

/// What the build hands to the part that needs root.
#[derive(Serialize, Deserialize)]
struct Plan {
    quicpath: PathBuf,
    programs: PathBuf,
    crates: Vec<Crate>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(plan) = &args.built {
        return serde_json::from_slice::<Plan>(&fs::read(plan)?)?.run();
    }
    packages::ensure(&[Purpose::Build, Purpose::Lab])?;
    let folder = peers::prepare(&cargo::target_folder()?.join("ports"))?;
    let mut crates = fetch(&folder)?;
    let is_chosen = |it: &Crate| {
        args.filters.is_empty() || args.filters.iter().any(|word| it.name.contains(word))
    };
    let names = Vec::from_iter(crates.iter().map(|it| &it.name));
    ensure!(
        crates.iter().any(is_chosen),
        "no port has such a name; choose from {names:?}"
    );
    build(&folder, &mut crates)?;
    crates.retain(is_chosen);
    let plan = Plan {
        quicpath: cargo::build(&["quicpath"], true)?.join("quicpath"),
        programs: cargo::outside_target()?.join("debug"),
        crates,
    };
    let file = folder.join("plan.json");
    fs::write(&file, serde_json::to_vec(&plan)?)?;
    root::go_on_with(&file)
}

/// Makes `folder` a workspace of the driver and the changed crates.
fn fetch(folder: &Path) -> Result<Vec<Crate>> {
    let ours = Path::new(WORKSPACE).canonicalize()?;
    let (manifest, lock) = (folder.join("Cargo.toml"), folder.join("Cargo.lock"));
    let mut text = fs::read_to_string(ours.join("tests/ports/Cargo.toml"))?;
    let library = ours.join("userspace/quicpath");
    writeln!(
        text,
        "[dependencies.quicpath]\npath = {library:?}\n[workspace]"
    )?;
    fs::write(&manifest, &text)?;
    copy(&ours.join("tests/ports/src"), &folder.join("src"))?;
    // As a start, so that the ports get the versions of quinn and tokio that we test with.
    fs::copy(ours.join("Cargo.lock"), lock)?;

    let mut metadata = cargo::anywhere("metadata");
    metadata.args(["--format-version=1", "--filter-platform=host-tuple"]);
    let metadata: Value = serde_json::from_str(&output(metadata.current_dir(folder))?)?;
    let package = |name: &str| {
        let mut packages = metadata["packages"].as_array().into_iter().flatten();
        (packages.find(|it| it["name"] == name))
            .with_context(|| format!("{name} is not among the driver's dependencies"))
    };
    let ports = BTreeMap::<String, Port>::deserialize(&package("driver")?["metadata"]["ports"])?;
    let mut crates = Vec::new();
    for (name, port) in ports {
        let published = package(&name)?;
        let source = PathBuf::deserialize(&published["manifest_path"])?.with_file_name("");
        let it = Crate {
            version: String::deserialize(&published["version"])?,
            folder: folder.join(&name),
            name,
            port,
            test_programs: Vec::new(),
        };
        (it.change(&source, &library)).with_context(|| format!("cannot change {}", it.name))?;
        crates.push(it);
    }

    // Only a member's tests can be built.
    let tested = crates.iter().filter(|it| !it.port.tests.is_empty());
    let members = Vec::from_iter(tested.map(|it| &it.name));
    writeln!(text, "members = {members:?}\n[patch.crates-io]")?;
    for Crate { name, .. } in &crates {
        writeln!(text, "{name}.path = {name:?}")?;
    }
    fs::write(manifest, text)?;
    // Otherwise the build would begin with a list of all that it adds to the lock file.
    output(
        cargo::anywhere("fetch")
            .args(["--target", "host-tuple"])
            .current_dir(folder),
    )?;
    Ok(crates)
}

/// The files keep their times, by which cargo knows what it has built.
fn copy(from: &Path, to: &Path) -> Result<()> {
    _ = fs::remove_dir_all(to);
    complete(Command::new("cp").arg("-Rp").args([from, to]))
}

/// All in one build, so that they agree on features and no dependency is compiled twice.
fn build(folder: &Path, crates: &mut [Crate]) -> Result<()> {
    let tests = crates.iter().flat_map(|it| &it.port.tests);
    let tests = (tests.filter(|name| *name != "lib")).flat_map(|name| ["--test", name]);
    let tests = Vec::from_iter(tests);
    let mut printed = String::new();
    // Only `test` builds unit tests, and only `build` the driver.
    for [subcommand, targets] in [["test", "--no-run --lib"], ["build", "--bins"]] {
        let mut command = cargo::outside(subcommand)?;
        let format = "--message-format=json-render-diagnostics,json-diagnostic-short";
        command.args(["--workspace", format]);
        command.args(targets.split(' ')).args(&tests);
        printed += &output(command.current_dir(folder).stderr(Stdio::inherit()))?;
    }
    let messages = printed.lines().map(serde_json::from_str);
    let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
    for it in crates {
        for name in &it.port.tests {
            let is_wanted = |message: &&Value| {
                let target = &message["target"];
                message["manifest_path"].as_str() == it.folder.join("Cargo.toml").to_str()
                    && (target["name"] == *name || target["kind"][0] == *name)
            };
            let program = (messages.iter().filter(is_wanted))
                .find_map(|message| message["executable"].as_str())
                .with_context(|| format!("{} has no test {name}", it.name))?;
            it.test_programs.push(program.into());
        }
    }
    Ok(())
}

impl Crate {
    /// Copies the published crate, changes the line, and adds the dependency.
    fn change(&self, source: &Path, library: &Path) -> Result<()> {
        let Port { file, old, new, .. } = &self.port;
        let text = fs::read_to_string(source.join(file))?;
        let mut lines = Vec::from_iter(text.split_inclusive('\n').map(String::from));
        let line = (lines.get_mut(self.port.line.wrapping_sub(1)))
            .filter(|line| line.contains(old))
            .with_context(|| format!("line {} of {file} lacks {old}", self.port.line))?;
        *line = line.replacen(old, new, 1);
        let manifest = fs::read_to_string(source.join("Cargo.toml"))?;
        let features = &self.port.features;
        let dependency = format!("path = {library:?}\nfeatures = {features:?}");
        let changes = [
            (file.as_str(), lines.concat()),
            (
                "Cargo.toml",
                format!("{manifest}\n[dependencies.quicpath]\n{dependency}\n"),
            ),
        ];
        // A newer file would be compiled again.
        let is_there = |(file, text): &(&str, String)| {
            fs::read_to_string(self.folder.join(file)).is_ok_and(|it| it == *text)
        };
        if !changes.iter().all(is_there) {
            copy(source, &self.folder)?;
            for (file, text) in changes {
                fs::write(self.folder.join(file), text)?;
            }
        }
        Ok(())
    }

    /// In a lab, where a server on a wildcard finds no NIC of the machine's.
    fn run_own_tests(&self) -> Result<()> {
        let lab = Lab::new(Profile::Wire)?;
        for (name, program) in self.port.tests.iter().zip(&self.test_programs) {
            let mut test = lab.server.command(program);
            test.args(self.port.skip.iter().flat_map(|name| ["--skip", name]));
            let mut test = Process::start(test.arg("--quiet").current_dir(&self.folder))?;
            let (status, log) = (test.wait()?, test.log());
            ensure!(status.success(), "its test {name} failed:\n{log}");
            ensure!(!log.contains(" 0 passed"), "its test {name} is empty");
            println!(
                "  {name}: {}",
                log.trim().lines().last().unwrap_or_default()
            );
        }
        Ok(())
    }
}

impl Plan {
    /// Goes on after a failure, and prints the table.
    fn run(&self) -> Result<()> {
        let mut table = row(["crate", "version", "line", "change", "in", "out", "verdict"]);
        let mut all_passed = true;
        for it in &self.crates {
            println!("{} {}", it.name, it.version);
            let (tested, measured) = (it.run_own_tests(), self.measure_each(&it.port));
            for error in [tested.as_ref().err(), measured.as_ref().err()] {
                error.inspect(|error| println!("  {error:#}"));
            }
            let percents = measured.ok();
            let passed = tested.is_ok()
                && percents.is_some_and(|both| both.iter().all(|it| *it > LEAST_PERCENT));
            let [inward, outward] =
                [0, 1].map(|way| percents.map_or("-".into(), |it| format!("{:.1}%", it[way])));
            table += &row([
                &it.name,
                &it.version,
                &format!("{}:{}", it.port.file, it.port.line),
                &format!("{} -> {}", it.port.old, it.port.new),
                &inward,
                &outward,
                if passed { "ok" } else { "FAILED" },
            ]);
            all_passed &= passed;
        }
        print!("\n{table}");
        ensure!(
            all_passed,
            "a port failed a check, or had no more than {LEAST_PERCENT}% of its packets on AF_XDP"
        );
        Ok(())
    }

    /// The lowest figures of the port's servers.
    fn measure_each(&self, port: &Port) -> Result<[f64; 2]> {
        let mut lowest = self.measure(port, &port.server)?;
        if let Some(server) = &port.unpatched_server {
            let percents = self.measure(port, server)?;
            lowest = [0, 1].map(|way| lowest[way].min(percents[way]));
        }
        Ok(lowest)
    }

    /// The percentages of the server's packets that take AF_XDP, in and out.
    fn measure(&self, port: &Port, server: &str) -> Result<[f64; 2]> {
        let (lab, site) = (Lab::new(Profile::Wire)?, Site::new()?);
        site.certify("localhost")?;
        let start = |host: &Host, line: &str| {
            let (program, args) = line.split_once(' ').unwrap_or((line, ""));
            let mut command = host.command(self.programs.join(program));
            command.args(args.split_whitespace());
            // The examples would log each request.
            command.env("RUST_LOG", "warn").env("NO_COLOR", "1");
            Process::start(command.current_dir(site.path("")))
        };
        let quicpath = Quicpath::on(&lab.server, &self.quicpath);
        let stats = || {
            let mut ask = quicpath.command(&format!("stats --json --listen {}", port.listen));
            anyhow::Ok(Stats(serde_json::from_str(&output(&mut ask)?)?))
        };

        let mut server = start(&lab.server, server)?;
        await_while_running(&mut server, || stats().is_ok())
            .with_context(|| format!("`quicpath stats` finds no server on {}", port.listen))?;
        let mut client = start(&lab.client, &port.client)?;
        let has_used = |it: Stats| {
            PATHS
                .iter()
                .all(|[fast, _]| it.total(fast).is_ok_and(|n| n > 0))
        };
        await_while_running(&mut client, || stats().is_ok_and(has_used)).with_context(|| {
            format!("the flow got no leases; the server said: {}", server.log())
        })?;
        let before = stats()?;
        thread::sleep(MEASURED_TIME);
        let after = stats()?;
        client.terminate().context("the client failed")?;
        if let Some(line) = &port.own_client {
            (start(&lab.server, line)?.finish()).context("its own client failed")?;
        }

        let mut percents = [0.0; 2];
        for (percent, [fast, slow]) in percents.iter_mut().zip(PATHS) {
            let rise = |name| anyhow::Ok(after.total(name)? - before.total(name)?);
            let (on, off) = (rise(fast)?, rise(slow)?);
            println!("  {fast} {on}, {slow} {off}");
            *percent = 100.0 * on as f64 / (on + off).max(1) as f64;
        }
        Ok(percents)
    }
}

fn await_while_running(process: &mut Process, holds: impl Fn() -> bool) -> Result<()> {
    process.wait_until(|_| Ok(holds()))?;
    ensure!(holds(), "the program has ended: {}", process.log());
    Ok(())
}

fn row([name, version, place, change, inward, outward, verdict]: [&str; 7]) -> String {
    format!("{name:<21}{version:<9}{place:<31}{change:<45}{inward:>7}{outward:>8}  {verdict}\n")
}
