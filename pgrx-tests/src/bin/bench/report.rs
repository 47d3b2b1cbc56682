//! The figures as text and as Markdown, and the machine that they were measured on.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use procfs::{CpuInfo, Current, Meminfo};
use slotguard_tests::Cluster;

use crate::figure::{Figure, Outcome, Samples, digits};
use crate::rig::time;

pub fn setting() -> String {
    let cluster = Cluster::new();
    let processors = CpuInfo::current().expect("read /proc/cpuinfo");
    let processor = processors.model_name(0).unwrap_or(std::env::consts::ARCH);
    let memory = Meminfo::current().expect("read /proc/meminfo").mem_total;
    let file_system = cluster.run("df", &["--output=fstype", "."]);
    format!(
        "PostgreSQL {}, {}. {} cores of {processor}, {} GB of memory, Linux {}. Data on {}, where an fdatasync of 8 kB takes {} ms.",
        cluster.run("pg_config", &["--version"]).trim().trim_start_matches("PostgreSQL "),
        if crate::is_quick() || cfg!(debug_assertions) {
            "TRIAL RUN, whose figures mean nothing"
        } else {
            "release build"
        },
        thread::available_parallelism().map_or(1, usize::from),
        memory.div_ceil(1 << 30),
        cluster.run("uname", &["-r"]).trim(),
        file_system.lines().last().unwrap_or_default(),
        digits(flush_time(&cluster.folder().join("probe"))),
    )
}

fn flush_time(path: &Path) -> f64 {
    let file = File::create(path).expect("create a file among the data");
    let flush =
        |_| time(|| file.write_all_at(&[1; 8192], 0).and_then(|()| file.sync_data()).expect("flush a file"));
    Samples((0..50).map(flush).collect()).median()
}

fn verdict(outcome: &Outcome) -> &'static str {
    if outcome.is_met { "met" } else { "MISSED" }
}

pub fn text(figure: &Figure) -> String {
    let outcome = figure.outcome();
    let line = |label: &str, value: &str| {
        if value.is_empty() { String::new() } else { format!("    {label:<27}{value}\n") }
    };
    let baseline = figure.baseline.iter().map(|(name, samples)| line(name, &figure.summary(samples)));
    format!("  {}\n", figure.title)
        + &line("slotguard", &figure.summary(&figure.ours))
        + &baseline.collect::<String>()
        + &line("result", &outcome.result)
        + &line(&format!("target {}", verdict(&outcome)), &outcome.target)
}

pub fn markdown(setting: &str, figures: &[Figure]) -> String {
    let mut page = format!(
        "{setting}\n\nEach figure is a median, with the 10th to 90th percentile and the number of samples. \
         Noise is two standard errors of the mean difference within a round.\n\n\
         | Measure | slotguard | Against | Result | Target | |\n|---|---|---|---|---|---|\n"
    );
    for figure in figures {
        let outcome = figure.outcome();
        let baseline =
            figure.baseline.as_ref().map(|(name, samples)| format!("{name}: {}", figure.summary(samples)));
        page += &format!(
            "| {} | {} | {} | {} | {} | {} |\n",
            figure.title,
            figure.summary(&figure.ours),
            baseline.unwrap_or_default(),
            outcome.result,
            outcome.target,
            verdict(&outcome)
        );
    }
    page + "\n![slotguard beside each baseline](bench.svg)\n"
}
