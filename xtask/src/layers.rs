//! No crate's imports go in a circle. In the library none goes up a layer either, and quinn stays
//! in `stack/` and the calls that replace its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    iter::zip,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::output;
use serde_json::Value;
use syn::visit::{self, Visit};

use crate::cargo;

const LIBRARY: &str = "userspace/quicpath/src/lib.rs";

/// From the bottom up. Each may import from itself and from those before it.
const LAYERS: [&str; 13] = [
    "sync", "error", "fallback", "packet", "host", "bpf", "io", "lane", "takeover", "stack",
    "runtime", "setup", "one_call",
];

const STACKS: [&str; 2] = ["quinn", "noq"];

/// A path, in its parts.
type Name = Vec<String>;

pub(crate) fn check() -> Result<()> {
    let metadata = output(cargo::command("metadata").args(["--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut report = String::new();
    for target in (list(&metadata["packages"]).iter()).flat_map(|it| list(&it["targets"])) {
        let root = Path::new(target["src_path"].as_str().context("a crate has no file")?);
        let mut files = BTreeMap::new();
        read_children(
            &fs::read_to_string(root)?,
            &root.with_file_name(""),
            &[],
            &mut files,
        )?;
        for fault in faults(&files, root.ends_with(LIBRARY))? {
            report += &format!("\n{}: {fault}", root.display());
        }
    }
    ensure!(
        report.is_empty(),
        "imports break the rules in docs/architecture.md:{report}"
    );
    Ok(())
}

/// Reads the files that `source` declares as modules, and theirs. A `#[path]` leads to a file of
/// another crate, and is not followed.
fn read_children(
    source: &str,
    folder: &Path,
    parent: &[String],
    files: &mut BTreeMap<Name, String>,
) -> Result<()> {
    for item in syn::parse_file(source)?.items {
        if let syn::Item::Mod(child) = item
            && child.content.is_none()
            && !child.attrs.iter().any(|it| it.path().is_ident("path"))
        {
            let name = child.ident.to_string();
            let (folder, module) = (folder.join(&name), [parent, &[name]].concat());
            let source = fs::read_to_string(folder.with_extension("rs"))
                .or_else(|_| fs::read_to_string(folder.join("mod.rs")))
                .with_context(|| format!("cannot read the module {}", folder.display()))?;
            read_children(&source, &folder, &module, files)?;
            files.insert(module, source);
        }
    }
    Ok(())
}

fn faults(files: &BTreeMap<Name, String>, has_layers: bool) -> Result<Vec<String>> {
    let (mut faults, mut imports) = (BTreeSet::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for (module, source) in files {
        let mut paths = Paths {
            module: module.clone(),
            found: Vec::new(),
        };
        paths.visit_file(&syn::parse_file(source)?);

        for path in &paths.found {
            if has_layers && let Some(rule) = broken_rule(&module[0], path) {
                faults.insert(format!(
                    "{} names {}, but {rule}",
                    module.join("::"),
                    path.join("::")
                ));
            }
            // A module's children are parts of it. So the import is between two siblings, where the
            // two paths part.
            let Some(target) = path.strip_prefix(&["crate".to_owned()]) else {
                continue;
            };
            if let Some(fork) = zip(module, target).position(|(ours, theirs)| ours != theirs) {
                let (from, to) = (module[..=fork].to_vec(), target[..=fork].to_vec());
                imports.entry(from).or_default().insert(to);
            }
        }
    }
    // What is left after the leaves at both ends are taken away, again and again, is in a cycle.
    loop {
        let is_leaf = |module: &&Name| {
            !imports[*module]
                .iter()
                .any(|target| imports.contains_key(target))
                || !imports.values().any(|others| others.contains(*module))
        };
        let Some(leaf) = imports.keys().find(is_leaf).cloned() else {
            break;
        };
        imports.remove(&leaf);
    }
    faults.extend(
        imports
            .keys()
            .map(|module| format!("{} is in a cycle of imports", module.join("::"))),
    );
    Ok(Vec::from_iter(faults))
}

fn broken_rule(layer: &str, path: &[String]) -> Option<&'static str> {
    let height = |layer: &str| LAYERS.iter().position(|known| *known == layer);
    match &Vec::from_iter(path.iter().map(String::as_str))[..] {
        _ if height(layer).is_none() => Some("it is in no layer"),
        ["crate", target, ..] if height(target).is_none() => Some("imports must name their layer"),
        ["crate", target, ..] if height(target) > height(layer) => Some("that layer is above it"),
        [name, _, ..]
            if STACKS.iter().any(|stack| name.starts_with(stack))
                && !["stack", "one_call"].contains(&layer) =>
        {
            Some("only stack/, the one call and public signatures may")
        }
        // Its channels need no runtime.
        ["tokio", "sync", ..] => None,
        ["tokio", ..] if height(layer) < height("stack") => {
            Some("there is no async runtime below stack/")
        }
        _ => None,
    }
}

/// Collects the paths in a file, with `super` and `self` spelled out from `crate`.
struct Paths {
    module: Name,
    found: Vec<Name>,
}

impl Paths {
    fn add(&mut self, path: Name) {
        let ups = path.iter().take_while(|part| *part == "super").count();
        if ups == 0 {
            return self.found.push(path);
        }
        let base = &self.module[..self.module.len().saturating_sub(ups)];
        self.found
            .push([&["crate".into()], base, &path[ups..]].concat());
    }

    fn add_tree(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            syn::UseTree::Name(name) => self.add(with(&name.ident)),
            syn::UseTree::Rename(rename) => self.add(with(&rename.ident)),
            syn::UseTree::Glob(_) => self.add(prefix.to_vec()),
            syn::UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_tree(prefix, tree);
                }
            }
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.add(
                path.segments
                    .iter()
                    .map(|part| part.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.module.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.module.pop();
    }

    /// A public signature has the types that it was released with.
    fn visit_impl_item_fn(&mut self, item: &syn::ImplItemFn) {
        if !matches!(item.vis, syn::Visibility::Public(_)) {
            self.visit_signature(&item.sig);
        }
        self.visit_block(&item.block);
    }

    fn visit_item_fn(&mut self, item: &syn::ItemFn) {
        if !matches!(item.vis, syn::Visibility::Public(_)) {
            self.visit_signature(&item.sig);
        }
        self.visit_block(&item.block);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults_of(files: &[(&str, &str)]) -> String {
        let module = |name: &str| name.split('/').map(String::from).collect();
        let files = files
            .iter()
            .map(|(name, it)| (module(name), it.to_string()));
        faults(&files.collect(), true).unwrap().join("\n")
    }

    #[test]
    fn the_workspace_keeps_the_rules() {
        check().unwrap();
    }

    #[test]
    fn each_kind_of_fault_is_found() {
        for (source, fault) in [
            ("use crate::{host::a, lane::b::C};", "above it"),
            ("fn f() { super::super::setup::g() }", "above it"),
            ("use crate::Builder;", "must name their layer"),
            (
                "impl A { pub(crate) fn f(_: quinn::Endpoint) {} }",
                "only stack/",
            ),
            ("use tokio::{sync::mpsc, time::sleep};", "no async runtime"),
            ("use super::b::B;", "io::b is in a cycle"),
        ] {
            assert!(
                faults_of(&[("io/a", source), ("io/b", "use crate::io::a::A;")]).contains(fault),
                "{source}"
            );
        }
        let folders = [
            ("io/a/x", "use crate::io::b::y;"),
            ("io/b/z", "use crate::io::a::w;"),
        ];
        assert!(faults_of(&folders).contains("io::b is in a cycle"));
        let allowed =
            "use crate::host::a; use tokio::sync::mpsc; impl A { pub fn f(_: quinn::Endpoint) {} }";
        assert_eq!(
            faults_of(&[("io/a", allowed), ("io/b", "use super::a::A;")]),
            ""
        );
    }
}
