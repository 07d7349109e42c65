//! What a launcher has told this process through its environment.

use std::net::IpAddr;
use std::time::Duration;

use candle_core::Result;

use super::NAME;
use crate::backend::check::fail;

/// Each launcher's names for the rank, the world size and the local rank. An inner launcher goes first.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    // A batch script has `SLURM_NTASKS` too, although it is one process.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];
const ADDRESS: &str = "NCCL_COMM_ID";
const TIMEOUT: &str = "CANDLE_FUSED_TIMEOUT";
const USUAL_TIMEOUT: Duration = Duration::from_secs(600);
/// torchrun's agent holds `MASTER_PORT`, and the next ports are often those of other jobs.
const PORT_OFFSET: u16 = 1000;

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    /// Where rank 0 listens. A process that is alone has one only if the user has named it.
    pub address: Option<String>,
    pub timeout: Duration,
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

fn number<T: std::str::FromStr>(get: Environment, name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.trim()
            .parse()
            .or_else(|_| fail(NAME, name, "be a whole number in range", &text))
    };
    get(name).map(parse).transpose()
}

impl Launch {
    pub fn of_process() -> Result<Self> {
        Self::read(&|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
    }

    fn read(get: Environment) -> Result<Self> {
        let [rank, size, local_rank] = place(get)?;
        let timeout = match number::<u32>(get, TIMEOUT)? {
            Some(0) => return fail(NAME, TIMEOUT, "be at least 1 second", 0),
            Some(seconds) => Duration::from_secs(seconds.into()),
            None => USUAL_TIMEOUT,
        };
        let address = match get(ADDRESS) {
            None if size > 1 => master_address(get, size)?,
            given => given,
        };
        Ok(Self {
            rank,
            size,
            local_rank,
            address,
            timeout,
        })
    }

    /// What NCCL needs in the environment, unless it is there. It takes the address in no other way.
    #[cfg_attr(not(any(test, feature = "nccl")), expect(dead_code))]
    fn nccl_settings(&self) -> Vec<(&str, &str)> {
        let Some(address) = &self.address else {
            return Vec::new();
        };
        let host = address
            .rsplit_once(':')
            .map_or("", |(host, _)| host.trim_matches(['[', ']']));
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let interface = is_loopback.then_some(("NCCL_SOCKET_IFNAME", "lo"));
        [(ADDRESS, &**address)]
            .into_iter()
            .chain(interface)
            .collect()
    }
}

#[cfg(feature = "nccl")]
ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn prepare_environment() {
        // `World::join` reports any error.
        for (name, value) in Launch::of_process().iter().flat_map(Launch::nccl_settings) {
            if std::env::var_os(name).is_none_or(|value| value.is_empty()) {
                // SAFETY: this runs before `main`, when no other thread could read the environment.
                unsafe { std::env::set_var(name, value) };
            }
        }
    }
}

/// The rank, the world size and the local rank.
fn place(get: Environment) -> Result<[usize; 3]> {
    for names in LAUNCHERS {
        if let [Some(_), Some(_), Some(_)] = names.map(get) {
            let [rank, size, local_rank] = names.map(|name| number::<u16>(get, name));
            let [rank, size, local_rank] =
                [rank?, size?, local_rank?].map(|n| usize::from(n.unwrap_or(0)));
            return match rank < size {
                true => Ok([rank, size, local_rank]),
                false => fail(
                    NAME,
                    names[0],
                    format!("be below {}, {size}", names[1]),
                    rank,
                ),
            };
        }
    }
    for [rank, size, local_rank] in LAUNCHERS {
        if let Some(count @ 2..) = number::<usize>(get, size)? {
            return fail(
                NAME,
                size,
                format!("come with {rank} and {local_rank}"),
                format!("{count} without"),
            );
        }
    }
    Ok([0, 1, 0])
}

fn master_address(get: Environment, size: usize) -> Result<Option<String>> {
    let (Some(mut host), Some(mut port)) = (get("MASTER_ADDR"), number::<u16>(get, "MASTER_PORT")?)
    else {
        return Ok(None);
    };
    if get("TORCHELASTIC_RUN_ID").is_some() {
        port = port
            .checked_add(PORT_OFFSET)
            .unwrap_or_else(|| port - PORT_OFFSET);
        // torchrun may choose the machine's public name, which ranks on one node do not need.
        if number(get, "LOCAL_WORLD_SIZE")? == Some(size) {
            host = "127.0.0.1".into();
        }
    }
    Ok(Some(match host.parse() {
        Ok(IpAddr::V6(ip)) => format!("[{ip}]:{port}"),
        _ => format!("{host}:{port}"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(environment: &str) -> Result<Launch> {
        let pairs = || {
            environment
                .split_whitespace()
                .filter_map(|pair| pair.split_once('='))
        };
        Launch::read(&|name| {
            pairs()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.into())
        })
    }

    #[test]
    fn each_launcher_is_read() -> Result<()> {
        let slurm = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1";
        for (environment, expected) in [
            ("", [0, 1, 0]),
            ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", [0, 1, 0]),
            (slurm, [5, 16, 1]),
            (
                &format!("WORLD_SIZE=16 PMI_RANK=5 PMI_SIZE=16 {slurm}"),
                [5, 16, 1],
            ),
            (
                &format!("RANK=9 WORLD_SIZE=32 LOCAL_RANK=3 {slurm}"),
                [9, 32, 3],
            ),
            (
                "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0",
                [2, 4, 0],
            ),
            ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1", [1, 2, 1]),
        ] {
            let launch = read(environment)?;
            assert_eq!(
                [launch.rank, launch.size, launch.local_rank],
                expected,
                "{environment}"
            );
        }
        for (environment, expected) in [
            (
                "WORLD_SIZE=2 RANK=0",
                "WORLD_SIZE must come with RANK and LOCAL_RANK",
            ),
            (
                "WORLD_SIZE=2 RANK=2 LOCAL_RANK=0",
                "RANK must be below WORLD_SIZE, 2, got 2",
            ),
            (
                "WORLD_SIZE=two RANK=0 LOCAL_RANK=0",
                "WORLD_SIZE must be a whole number",
            ),
            ("CANDLE_FUSED_TIMEOUT=0", "at least 1 second"),
        ] {
            let error = read(environment).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        Ok(())
    }

    #[test]
    fn the_address_is_the_users() -> Result<()> {
        let torchrun = "TORCHELASTIC_RUN_ID=x MASTER_ADDR=node1 MASTER_PORT=29500";
        let lo = ("NCCL_SOCKET_IFNAME", "lo");
        for (environment, expected) in [
            ("", vec![]),
            (
                &format!("{torchrun} LOCAL_WORLD_SIZE=2"),
                vec![(ADDRESS, "node1:30500")],
            ),
            (
                &format!("{torchrun} LOCAL_WORLD_SIZE=4"),
                vec![(ADDRESS, "127.0.0.1:30500"), lo],
            ),
            (
                &format!("{torchrun} NCCL_COMM_ID=10.0.0.1:7"),
                vec![(ADDRESS, "10.0.0.1:7")],
            ),
            (
                "MASTER_ADDR=node1 MASTER_PORT=29500",
                vec![(ADDRESS, "node1:29500")],
            ),
            (
                "MASTER_ADDR=::1 MASTER_PORT=7",
                vec![(ADDRESS, "[::1]:7"), lo],
            ),
        ] {
            let launch = read(&format!("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 {environment}"))?;
            assert_eq!(launch.nccl_settings(), expected, "{environment}");
        }
        assert_eq!(read(torchrun)?.address, None);
        Ok(())
    }
}
