/// A guest in a container says this first. It changes with the version, and with the frames' definitions.
pub fn greeting() -> String {
    let definitions = [
        include_str!("messages.rs"),
        include_str!("../../backends/src/container/messages.rs"),
    ];
    let mut checksum = flate2::Crc::new();
    definitions
        .iter()
        .for_each(|text| checksum.update(text.as_bytes()));
    format!(
        "shutfast {} {:08x}\n",
        env!("CARGO_PKG_VERSION"),
        checksum.sum()
    )
}
