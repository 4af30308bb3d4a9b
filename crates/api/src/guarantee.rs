use crate::names::named_enum;

named_enum! {
    /// An outcome that a sandbox promises. Each is required unless the operator waives it by name.
    Guarantee, "guarantee" {
        Filesystem = "filesystem",
        Network = "network",
        Processes = "processes",
        Privileges = "privileges",
        Syscalls = "syscalls",
        Memory = "memory",
        Pids = "pids",
        Disk = "disk",
        Cpu = "cpu" | "cpus",
    }
}
