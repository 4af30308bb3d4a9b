use crate::names::named_enum;

named_enum! {
    /// What builds the sandbox.
    #[derive(Default)]
    BackendName as "Backend", "back end" {
        /// The first back end that proves everything required. Never `Host`.
        #[default]
        Auto = "auto",
        Native = "native",
        Landlock = "landlock",
        Docker = "docker",
        Podman = "podman",
        Nerdctl = "nerdctl",
        Kubernetes = "kubernetes" | "k8s",
        Remote = "remote",
        Host = "host",
    }
}
