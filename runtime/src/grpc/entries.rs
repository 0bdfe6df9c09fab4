//! Counts the entries of a message's lists as its bytes arrive, before anything decodes it.
//!
//! An empty entry takes two bytes on the wire and some hundred in memory, so a limit on the size of
//! a message is none on what decoding it costs. The format is described at
//! <https://protobuf.dev/programming-guides/encoding/>.

use std::sync::LazyLock;

use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};
use tonic::Status;

/// A string or a number in a list takes about this much less memory than a message.
const SCALARS_PER_ENTRY: usize = 8;
const SMALLEST_ENTRY_BYTES: usize = 2;
const LONGEST_VARINT_BYTES: usize = 10;

static API: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(decant_proto::DESCRIPTOR).expect("the build wrote valid descriptors")
});

pub(super) struct Entries {
    limit: usize,
    /// In scalars.
    counted: usize,
    /// How many bytes have been read.
    offset: usize,
    /// The messages that the offset is in, outermost first, each with the offset of its end.
    open: Vec<(MessageDescriptor, usize)>,
    next: Next,
    /// What has come of the key or varint that is being read.
    varint: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Next {
    Key,
    Number,
    /// The length of the field with this number.
    Length(u32),
    Skip(usize),
}

impl Entries {
    /// For a request of `size` bytes to a method such as `/decant.v1.AgentService/Link`. `None` if
    /// it is too small to be over `limit`, or is for health or reflection, whose requests have no lists.
    pub fn of(method: &str, size: usize, limit: usize) -> Option<Self> {
        if size <= limit * SMALLEST_ENTRY_BYTES {
            return None;
        }
        let (service, method) = method.strip_prefix('/')?.split_once('/')?;
        let service = API.get_service_by_name(service)?;
        let request = service.methods().find(|it| it.name() == method)?.input();
        Some(Self {
            limit,
            counted: 0,
            offset: 0,
            open: vec![(request, size)],
            next: Next::Key,
            varint: Vec::new(),
        })
    }

    /// Takes the next bytes of the message.
    pub fn read(&mut self, mut bytes: &[u8]) -> Result<(), Status> {
        while let [byte, rest @ ..] = bytes {
            if let Next::Skip(left) = self.next {
                let skipped = left.min(bytes.len());
                bytes = &bytes[skipped..];
                self.offset += skipped;
                self.next = skip(left - skipped);
                continue;
            }
            bytes = rest;
            self.offset += 1;
            self.varint.push(*byte);
            if *byte < 0x80 || self.varint.len() == LONGEST_VARINT_BYTES {
                self.next = self
                    .after_varint()
                    .ok_or_else(|| Status::invalid_argument("the message is not valid Protobuf"))?;
                self.varint.clear();
            }
            if self.counted > self.limit * SCALARS_PER_ENTRY {
                return Err(Status::resource_exhausted(format!(
                    "a message's lists are over the limit of {} entries",
                    self.limit
                )));
            }
        }
        Ok(())
    }

    /// `None` if the message is malformed.
    fn after_varint(&mut self) -> Option<Next> {
        let mut varint = self.varint.as_slice();
        match self.next {
            Next::Key => {
                let start = self.offset - varint.len();
                while self.open.pop_if(|(_, end)| *end <= start).is_some() {}
                match decode_key(&mut varint).ok()? {
                    (_, WireType::Varint) => Some(Next::Number),
                    (_, WireType::ThirtyTwoBit) => Some(Next::Skip(4)),
                    (_, WireType::SixtyFourBit) => Some(Next::Skip(8)),
                    (number, WireType::LengthDelimited) => Some(Next::Length(number)),
                    // Proto3 has no groups.
                    (_, WireType::StartGroup | WireType::EndGroup) => None,
                }
            }
            Next::Length(number) => {
                let length = usize::try_from(decode_varint(&mut varint).ok()?).ok()?;
                let (message, end) = self.open.last()?;
                if length > end.checked_sub(self.offset)? {
                    return None;
                }
                let Some(field) = message.get_field(number) else {
                    return Some(skip(length));
                };
                let entries = usize::from(field.is_list() || field.is_map());
                let Kind::Message(inner) = field.kind() else {
                    self.counted += entries;
                    return Some(skip(length));
                };
                self.counted += entries * SCALARS_PER_ENTRY;
                self.open.push((inner, self.offset + length));
                Some(Next::Key)
            }
            Next::Number | Next::Skip(_) => Some(Next::Key),
        }
    }
}

fn skip(bytes: usize) -> Next {
    if bytes == 0 {
        Next::Key
    } else {
        Next::Skip(bytes)
    }
}

#[cfg(test)]
mod tests {
    use decant_proto::v1::{link_request::Message, *};
    use proptest::prelude::*;
    use prost::Message as _;
    use tonic::Code;

    use super::*;

    const LINK: &str = "/decant.v1.AgentService/Link";

    fn encoded(message: Message) -> Vec<u8> {
        let message = Some(message);
        LinkRequest { message }.encode_to_vec()
    }

    fn guest(nodes: Vec<Node>, removed: usize) -> Message {
        let removed_nodes = vec![String::new(); removed];
        Message::Guest(GuestUpdate {
            nodes,
            removed_nodes,
        })
    }

    fn verdict(bytes: &[u8], limit: usize) -> Result<(), Code> {
        let mut entries = Entries::of(LINK, bytes.len(), limit).unwrap();
        entries.read(bytes).map_err(|status| status.code())
    }

    #[test]
    fn empty_entries_are_refused_in_whichever_list_they_are() {
        let addresses = vec![String::new(); 900];
        let drain = Some(DrainProgress {
            blockers: vec![Blocker::default(); 101],
            ..DrainProgress::default()
        });
        let vms = vec![Vm {
            migrations: vec![Migration::default(); 100],
            ..Vm::default()
        }];
        for message in [
            guest(vec![Node::default(); 101], 0),
            guest(vec![], 801),
            guest(
                vec![Node {
                    addresses,
                    ..Node::default()
                }],
                0,
            ),
            Message::Report(Report {
                drain,
                ..Report::default()
            }),
            Message::Infra(InfraUpdate {
                vms,
                ..InfraUpdate::default()
            }),
        ] {
            assert_eq!(
                verdict(&encoded(message), 100),
                Err(Code::ResourceExhausted)
            );
        }
        assert_eq!(
            verdict(&encoded(guest(vec![Node::default(); 99], 8)), 100),
            Ok(())
        );
    }

    #[test]
    fn updates_that_the_decoder_would_merge_are_counted_together() {
        let merged = encoded(guest(vec![Node::default()], 0)).repeat(101);
        assert_eq!(verdict(&merged, 100), Err(Code::ResourceExhausted));
    }

    #[test]
    fn a_list_that_runs_past_the_end_of_its_parent_is_refused() {
        // A guest update of two bytes, with a node of four in it.
        let bytes = [0x22, 2, 0x0a, 4, 0x3a, 0, 0x3a, 0];
        assert_eq!(verdict(&bytes, 1), Err(Code::InvalidArgument));
    }

    #[test]
    fn a_field_of_a_later_release_is_passed_over() {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(99, &[0x22, 2, 0x0a, 0].repeat(100), &mut bytes);
        prost::encoding::fixed64::encode(98, &u64::MAX, &mut bytes);
        assert_eq!(verdict(&bytes, 1), Ok(()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_count_is_what_decoding_gives_however_the_bytes_are_cut(
            nodes in prop::collection::vec((".{0,200}", prop::collection::vec(".{0,9}", 0..5), any::<bool>()), 1..20),
            removed in 0..9usize,
            cut in 1..300usize,
        ) {
            let addresses: usize = nodes.iter().map(|(_, addresses, _)| addresses.len()).sum();
            let expected = nodes.len() * SCALARS_PER_ENTRY + addresses + removed;
            let nodes = nodes.into_iter().map(|(name, addresses, ready)| {
                Node { name, addresses, ready, cordon: ready.then(Cordon::default), ..Node::default() }
            });
            let bytes = encoded(guest(nodes.collect(), removed));
            let mut entries = Entries { limit: 1000, ..Entries::of(LINK, bytes.len(), 0).unwrap() };
            for chunk in bytes.chunks(cut) {
                prop_assert!(entries.read(chunk).is_ok());
            }
            prop_assert_eq!(entries.counted, expected);
        }
    }
}
