//! Several processes on NCCL. They share one GPU, since each claims a host of its own, and talk over loopback.

use crate::support::Desk;

#[test]
fn several_ranks_never_train_alone() {
    let desk = Desk::new("llama3");
    let mut command = desk.command("--output saved");
    command.envs([("RANK", "1"), ("LOCAL_RANK", "1"), ("WORLD_SIZE", "2")]);
    let expected = if cfg!(feature = "nccl") {
        "NCCL_COMM_ID"
    } else {
        "--features nccl"
    };
    let error = desk.outcome(&mut command).unwrap_err();
    assert!(
        error.contains(expected) && !desk.path("saved").exists(),
        "{error}"
    );
}

#[cfg(feature = "nccl")]
mod on_nccl {
    use std::io::Read;
    use std::net::TcpListener;
    use std::process::{Child, Command, Stdio};
    use std::thread::sleep;
    use std::time::Duration;

    use candle_core::{DType, Device};

    use crate::support::{Desk, Report, assert_close, pairs, send_signal};

    const STATE: &str = "training-state.safetensors";
    const ENDLESS: &str =
        "--steps 100000000 --warmup 0 --schedule constant --lr 0.001 --save-every 3 --output saved";

    fn free_port() -> String {
        TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string()
    }

    fn desk() -> Desk {
        let desk = Desk::new("llama3");
        desk.write_records("pairs.jsonl", pairs(90));
        desk
    }

    /// The processes are killed if the test fails.
    struct Ranks(Vec<Child>);

    impl Ranks {
        /// `#` in the flags stands for the rank.
        fn start(desk: &Desk, ranks: &[usize], size: usize, flags: &str, timeout: usize) -> Self {
            let address = format!("127.0.0.1:{}", free_port());
            let start = |rank: &usize| {
                desk.command(&flags.replace('#', &rank.to_string()))
                    .envs(
                        ["RANK", "LOCAL_RANK", "NCCL_HOSTID"].map(|name| (name, rank.to_string())),
                    )
                    .envs(
                        [("WORLD_SIZE", size), ("CANDLE_FUSED_TIMEOUT", timeout)]
                            .map(|(name, n)| (name, n.to_string())),
                    )
                    .envs([("NCCL_COMM_ID", &*address), ("NCCL_IB_DISABLE", "1")])
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped())
                    .spawn()
                    .unwrap()
            };
            Self(ranks.iter().map(start).collect())
        }

        /// Three that have saved once.
        fn running(desk: &Desk, timeout: usize) -> Self {
            let mut ranks = Self::start(desk, &[0, 1, 2], 3, ENDLESS, timeout);
            while !desk.path("saved/model.safetensors").exists() {
                assert!(
                    ranks.0[0].try_wait().unwrap().is_none(),
                    "{:?}",
                    ranks.end(0)
                );
                sleep(Duration::from_millis(5));
            }
            ranks
        }

        /// Its exit code, and all that it has printed.
        fn end(&mut self, rank: usize) -> (Option<i32>, String) {
            let (child, mut text) = (&mut self.0[rank], String::new());
            let mut both = child
                .stdout
                .take()
                .unwrap()
                .chain(child.stderr.take().unwrap());
            both.read_to_string(&mut text).unwrap();
            (child.wait().unwrap().code(), text)
        }

        #[track_caller]
        fn assert_fails(&mut self, rank: usize, expected: &str) {
            let (code, text) = self.end(rank);
            println!("{}", text.lines().last().unwrap_or_default());
            assert!(
                code == Some(1) && text.contains(expected),
                "rank {rank}: {code:?} {text}"
            );
        }
    }

    impl Drop for Ranks {
        fn drop(&mut self) {
            self.0.iter_mut().for_each(|child| drop(child.kill()));
        }
    }

    fn report(desk: &Desk) -> Report {
        serde_json::from_value(desk.json("report.json")).unwrap()
    }

    #[track_caller]
    fn run(desk: &Desk, size: usize, flags: &str) -> Report {
        let mut ranks = Ranks::start(desk, &Vec::from_iter(0..size), size, flags, 120);
        for rank in 0..size {
            let (code, text) = ranks.end(rank);
            assert!(
                code == Some(0) && text.is_empty() == (rank > 0),
                "{flags}; rank {rank}: {code:?} {text}"
            );
        }
        report(desk)
    }

    fn launch(desk: &Desk, launcher: &str, size: usize, flags: &str) -> Report {
        let (program, port, size) = (desk.command(flags), free_port(), size.to_string());
        let mut command = Command::new(launcher);
        match launcher {
            "torchrun" => command.args([
                "--no-python",
                "--nproc-per-node",
                &size,
                "--master-addr=127.0.0.1",
                "--master-port",
                &port,
            ]),
            _ => command
                .args(["-np", &size])
                .env("NCCL_COMM_ID", format!("127.0.0.1:{port}"))
                .envs(
                    ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"]
                        .map(|name| (name, "1")),
                )
                .env("OMPI_MCA_oob_tcp_if_include", "lo"),
        };
        let output = command
            .args([
                "sh",
                "-c",
                r#"NCCL_HOSTID=rank$RANK$OMPI_COMM_WORLD_RANK$PMI_RANK exec "$0" "$@""#,
            ])
            .arg(program.get_program())
            .args(program.get_args())
            .env("NCCL_IB_DISABLE", "1")
            .current_dir(desk.path(""))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        report(desk)
    }

    fn weights(desk: &Desk, folder: &str) -> Vec<f32> {
        let all = candle_core::safetensors::load(
            desk.path(folder).join("model.safetensors"),
            &Device::Cpu,
        )
        .unwrap();
        let all = std::collections::BTreeMap::from_iter(all).into_values();
        all.flat_map(|tensor| {
            tensor
                .flatten_all()
                .unwrap()
                .to_dtype(DType::F32)
                .unwrap()
                .to_vec1::<f32>()
                .unwrap()
        })
        .collect()
    }

    /// As a share of how far training has moved them.
    fn distance(desk: &Desk, got: &str, expected: &str) -> f32 {
        let [got, expected, start] = [got, expected, "model"].map(|folder| weights(desk, folder));
        let from = |other: &[f32]| {
            expected
                .iter()
                .zip(other)
                .map(|(a, b)| (a - b).powi(2))
                .sum::<f32>()
                .sqrt()
        };
        from(&got) / from(&start)
    }

    fn deviation(got: &[f64], expected: &[f64]) -> f64 {
        got.iter()
            .zip(expected)
            .map(|(got, expected)| (got / expected - 1.0).abs())
            .fold(0.0, f64::max)
    }

    #[test]
    fn both_launchers_follow_one_process_and_give_the_same_bits() {
        let (desk, flags) = (desk(), "--data pairs.jsonl --no-replay --lr 0.003");
        for size in [2, 3] {
            let expected = desk.run(&format!(
                "{flags} --accumulate {size} --output alone-{size}"
            ));
            let [first, second] = ["torchrun", "mpirun"].map(|launcher| {
                launch(
                    &desk,
                    launcher,
                    size,
                    &format!("{flags} --output {launcher}-{size}"),
                )
            });
            let [torchrun, mpirun, alone] =
                ["torchrun", "mpirun", "alone"].map(|name| format!("{name}-{size}"));
            let off = distance(&desk, &torchrun, &alone);
            println!(
                "{size} ranks: losses {:.1e}, weights {off:.1e}",
                deviation(&first.losses, &expected.losses)
            );
            assert_close(&first.losses, &expected.losses, 1e-5);
            assert!(off < 1e-3, "{off}");
            assert_eq!(
                (first, weights(&desk, &torchrun)),
                (second, weights(&desk, &mpirun))
            );
        }
    }

    #[test]
    fn every_kind_of_run_follows_one_process() {
        let wide = "--random-init --dtype bf16 --data text.txt --validation 0 --sample 0 --steps 5 --lr 0.0003";
        for (size, flags, tolerance) in [
            (
                3,
                "--data pairs.jsonl --lora 4 --no-replay --checkpointing",
                1e-4,
            ),
            (2, "--data pairs.jsonl --optimizer muon --lr 0.003", 1e-3),
            (
                3,
                "--data pairs.jsonl --dtype f16 --lr 0.003 --no-replay",
                2e-3,
            ),
            (
                2,
                &format!("{wide} --optimizer-state 8bit --no-replay"),
                1e-2,
            ),
            (2, &format!("{wide} --fp8 --batch 64 --no-replay"), 1e-2),
        ] {
            let desk = desk();
            if flags.contains("--random-init") {
                desk.write("text.txt", desk.read("text.txt").repeat(40));
                desk.configure(serde_json::json!({"hidden_size": 1024, "intermediate_size": 1024, "head_dim": 256, "initializer_range": 0.02}));
            }
            let expected = desk
                .run(&format!("{flags} --accumulate {}", 2 * size))
                .losses;
            let got = run(&desk, size, &format!("{flags} --accumulate 2")).losses;
            println!(
                "{size} ranks, {flags}: losses {:.1e}",
                deviation(&got, &expected)
            );
            assert_close(&got, &expected, tolerance);
        }
    }

    #[test]
    fn a_run_resumes_at_another_world_size() {
        let (desk, flags) = (desk(), "--data pairs.jsonl --no-replay --lr 0.003");
        let expected = desk
            .run(&format!("{flags} --accumulate 2 --output alone"))
            .losses;
        let losses = [
            run(&desk, 2, &format!("{flags} --output saved --until 2")).losses,
            run(
                &desk,
                3,
                &format!("{flags} --output saved --resume --until 4"),
            )
            .losses,
            desk.run(&format!("{flags} --output saved --resume")).losses,
        ];
        assert_close(&losses.concat(), &expected, 1e-5);
        assert!(distance(&desk, "saved", "alone") < 1e-3);
    }

    #[test]
    fn a_rank_that_is_killed_or_hangs_ends_the_rest_and_spoils_no_checkpoint() {
        for (signal, rank, timeout, expected) in [
            ("KILL", 0, 15, "another rank has died"),
            ("STOP", 1, 8, "another rank has died"),
        ] {
            let desk = desk();
            let mut ranks = Ranks::running(&desk, timeout);
            send_signal(&ranks.0[rank], signal);
            (0..3)
                .filter(|&other| other != rank)
                .for_each(|other| ranks.assert_fails(other, expected));
            drop(ranks);
            assert!(desk.path("saved").join(STATE).exists());
            assert!(
                desk.says(&format!("{ENDLESS} --resume --until 1"))
                    .contains("resuming after step")
            );
        }
    }

    #[test]
    fn a_signal_to_one_rank_has_all_save() {
        let desk = desk();
        let mut ranks = Ranks::running(&desk, 120);
        send_signal(&ranks.0[2], "TERM");
        let ends = [0, 1, 2].map(|rank| ranks.end(rank));
        assert!(
            ends.iter().all(|end| end.0 == Some(143)) && ends[0].1.contains("saved after step"),
            "{ends:?}"
        );
    }

    #[test]
    fn ranks_that_disagree_or_never_come_are_an_error() {
        let desk = desk();
        (0..2).for_each(|rank| desk.write_records(&format!("{rank}.jsonl"), pairs(50 + rank)));
        let mut ranks = Ranks::start(&desk, &[0, 1], 2, "--data #.jsonl", 120);
        (0..2).for_each(|rank| ranks.assert_fails(rank, "the ranks disagree on the data"));
        for rank in [0, 1] {
            Ranks::start(&desk, &[rank], 2, "", 2)
                .assert_fails(0, "the 2 ranks cannot meet at 127.0.0.1");
        }
    }
}
