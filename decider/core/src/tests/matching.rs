use super::*;
use crate::model::matching::Nodes;

/// Looks for VM `vm`, with hostname `os`, on host `host`, among (name, provider ID) pairs.
fn find(node_name: Option<&str>, nodes: &[(&str, &str)]) -> String {
    let vmi = Some(Vmi {
        host: Some("host".into()),
        ..Vmi::default()
    });
    let vm = Vm {
        node_name: node_name.map(Into::into),
        hostname: "os".to_owned(),
        vmi,
        ..Vm::default()
    };
    let mut all = Nodes::default();
    for (name, id) in nodes {
        let node = Node {
            provider_id: id.to_string(),
            ..Node::default()
        };
        all.set(&name.into(), Some(node));
    }
    match all.fitting(&vm_id("vm"), &vm, 2)[..] {
        [] => "none".to_owned(),
        [name] => name.to_string(),
        _ => "several".to_owned(),
    }
}

#[test]
fn the_override_beats_the_provider_id_which_beats_the_name_which_beats_the_hostname() {
    let nodes = [
        ("chosen", ""),
        ("provided", "kubevirt://vm"),
        ("vm", ""),
        ("os", ""),
        ("host", ""),
    ];
    assert_eq!(find(Some("chosen"), &nodes), "chosen");
    assert_eq!(
        [1, 2, 3, 4].map(|from| find(None, &nodes[from..])),
        ["provided", "vm", "os", "none"]
    );
}

#[test]
fn what_is_in_doubt_is_not_guessed() {
    assert_eq!(find(Some("typo"), &[("vm", "kubevirt://vm")]), "none");
    assert_eq!(find(None, &[("vm", "kubevirt://another")]), "none");
    assert_eq!(
        find(None, &[("vm", "kubevirt://vm"), ("copy", "kubevirt://vm")]),
        "several"
    );
}

#[test]
fn the_system_uuid_beats_a_name() {
    let mut nodes = Nodes::default();
    for (name, uuid) in [("vm", "0b"), ("renamed", "0A"), ("blank", "")] {
        let node = Node {
            system_uuid: uuid.to_owned(),
            ..Node::default()
        };
        nodes.set(&name.into(), Some(node));
    }
    let find = |uuid: &str| {
        let vm = Vm {
            firmware_uuid: uuid.to_owned(),
            ..Vm::default()
        };
        nodes.find(&vm_id("vm"), &vm).unwrap().to_string()
    };
    assert_eq!(["0a", "0c", ""].map(find), ["renamed", "vm", "vm"]);
}
