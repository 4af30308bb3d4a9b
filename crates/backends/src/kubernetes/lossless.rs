//! A typed Kubernetes object that keeps its JSON.

use k8s_openapi::{Metadata, Resource};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// A typed object silently drops the fields that a newer cluster has added, so two typed objects can be equal when
/// the stored ones are not. A check that a part of an object is *exactly* as requested must use [`Self::same_at`].
#[derive(Clone, Debug)]
pub(super) struct Lossless<K> {
    object: K,
    json: Value,
}

impl<K> Lossless<K> {
    pub fn new(object: K) -> Self
    where
        K: Serialize,
    {
        let json = serde_json::to_value(&object).expect("a Kubernetes object is JSON");
        Self { object, json }
    }

    /// Whether both objects have the part at this JSON pointer, and it is the same, unknown fields included.
    pub fn same_at(&self, other: &Self, pointer: &str) -> bool {
        let part = self.json.pointer(pointer);
        part.is_some() && part == other.json.pointer(pointer)
    }
}

impl<K> std::ops::Deref for Lossless<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.object
    }
}

impl<K> Serialize for Lossless<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lossless<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        // `K`'s deserialiser is large. Going through `Value` compiles it once, not once for each kind of response.
        let object = K::deserialize(&json).map_err(de::Error::custom)?;
        Ok(Self { object, json })
    }
}

impl<K: Resource> Resource for Lossless<K> {
    const API_VERSION: &str = K::API_VERSION;
    const GROUP: &str = K::GROUP;
    const KIND: &str = K::KIND;
    const VERSION: &str = K::VERSION;
    const URL_PATH_SEGMENT: &str = K::URL_PATH_SEGMENT;
    type Scope = K::Scope;
}

impl<K: Metadata> Metadata for Lossless<K> {
    type Ty = K::Ty;

    fn metadata(&self) -> &K::Ty {
        self.object.metadata()
    }

    fn metadata_mut(&mut self) -> &mut K::Ty {
        self.object.metadata_mut()
    }
}
