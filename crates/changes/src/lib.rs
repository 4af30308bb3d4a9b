//! What a run changed in a workspace under review.
