//! What a pull or an import says as it goes.

#[derive(Clone, Copy, Debug)]
pub struct LayerProgress {
    /// The lowest layer is number 1.
    pub number: usize,
    pub count: usize,
    /// The layer's size as it is fetched.
    pub bytes: u64,
    pub step: LayerStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerStep {
    AlreadyStored,
    Fetching { received: u64 },
    Unpacking,
    Unpacked,
}
