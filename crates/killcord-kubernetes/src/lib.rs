//! Applies guards to the pods of a Kubernetes node.
