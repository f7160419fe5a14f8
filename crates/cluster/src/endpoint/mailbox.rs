//! Point-to-point messages, with the same buffering and errors on every transport.
//!
//! Segments are sent in synchronous mode, so no behaviour depends on an eager limit. A rank that
//! waits in a send, a receive or a validation round moves every incoming segment to an
//! unexpected-message queue, so two ranks can send to each other before they receive.
//!
//! A receive would deadlock if its source entered a collective, or left, without sending. The
//! receiver therefore *subscribes* to the source, which notifies its subscribers when it waits in
//! a validation round. If that is a round that the receiver has yet to join, the receiver joins
//! it, and all ranks get the error.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Endpoint;
use crate::transport::{Envelope, MAX_SEGMENT_BYTES, Transport, ValidationWords};
use crate::{Error, Result};

const SEGMENT_TAG: u16 = 0;
const LAST_SEGMENT_TAG: u16 = 1;
const SUBSCRIBE_TAG: u16 = 2;
/// A notification's tag is this plus the round's index, modulo [`ROUND_TAG_COUNT`].
const FIRST_ROUND_TAG: u16 = 3;
/// MPI guarantees tags up to 32767.
const ROUND_TAG_COUNT: u64 = 1 << 14;

#[derive(Default)]
struct Message {
    /// Shorter than `byte_count` if the allocation failed.
    bytes: Vec<u8>,
    byte_count: usize,
}

#[derive(Default)]
struct Peer {
    complete_messages: VecDeque<Message>,
    partial_message: Message,
    /// The validation round in which it last reported waiting.
    blocked_round: Option<u64>,
}

pub(super) struct Mailbox {
    peers: BTreeMap<usize, Peer>,
    /// The ranks to notify when this one next waits in a round.
    subscribers: BTreeSet<usize>,
    /// The ranks that owe this one a notification.
    subscriptions: BTreeSet<usize>,
    /// The number of validation rounds that this rank has completed.
    round: u64,
    /// Receives a message's segment or a collective's window, if there is no memory for it.
    pub discard_buffer: Vec<u8>,
}

impl Mailbox {
    pub(super) fn new(discard_bytes: usize) -> Self {
        Self {
            peers: BTreeMap::new(),
            subscribers: BTreeSet::new(),
            subscriptions: BTreeSet::new(),
            round: 0,
            discard_buffer: vec![0; discard_bytes.max(MAX_SEGMENT_BYTES)],
        }
    }

    pub(super) fn round(&self) -> u64 {
        self.round
    }

    fn round_tag(&self) -> u16 {
        FIRST_ROUND_TAG + (self.round % ROUND_TAG_COUNT) as u16
    }

    /// Receives everything that has arrived.
    fn poll(&mut self, transport: &dyn Transport) {
        while let Some(envelope @ Envelope { source, tag, .. }) = transport.probe() {
            if let SEGMENT_TAG | LAST_SEGMENT_TAG = tag {
                self.receive_segment(transport, envelope);
                continue;
            }
            transport.receive(envelope, &mut []);
            if tag == SUBSCRIBE_TAG {
                self.subscribers.insert(source);
            } else {
                let blocked_round = (tag == self.round_tag()).then_some(self.round);
                self.peers.entry(source).or_default().blocked_round = blocked_round;
                self.subscriptions.remove(&source);
            }
        }
    }

    fn receive_segment(&mut self, transport: &dyn Transport, envelope: Envelope) {
        let peer = self.peers.entry(envelope.source).or_default();
        let Message { bytes, byte_count } = &mut peer.partial_message;
        let offset = *byte_count;
        *byte_count += envelope.byte_count;
        if bytes.len() == offset && bytes.try_reserve(envelope.byte_count).is_ok() {
            bytes.resize(*byte_count, 0);
            transport.receive(envelope, &mut bytes[offset..]);
        } else {
            *bytes = Vec::new();
            transport.receive(envelope, &mut self.discard_buffer[..envelope.byte_count]);
        }
        if envelope.tag == LAST_SEGMENT_TAG {
            peer.complete_messages.push_back(std::mem::take(&mut peer.partial_message));
        }
    }

    fn notify_subscribers(&mut self, transport: &dyn Transport) {
        while let Some(subscriber) = self.subscribers.pop_first() {
            transport.notify(subscriber, self.round_tag());
        }
    }

    /// Returns the next message from `source`, or `None` if it waits for this rank in a round.
    fn wait_for_message(
        &mut self,
        transport: &dyn Transport,
        source: usize,
    ) -> Result<Option<Message>> {
        let mut message = None;
        transport.wait_until(&mut || {
            self.poll(transport);
            let peer = self.peers.entry(source).or_default();
            message = peer.complete_messages.pop_front();
            let is_done = message.is_some() || peer.blocked_round == Some(self.round);
            if !is_done && self.subscriptions.insert(source) {
                transport.notify(source, SUBSCRIBE_TAG);
            }
            is_done
        })?;
        Ok(message)
    }
}

impl Endpoint {
    pub(crate) fn send(&self, destination: usize, data: &[u8]) -> Result<()> {
        self.communicate(|transport| {
            let mut poll = || self.mailbox.borrow_mut().poll(transport);
            let mut remainder = data;
            while remainder.len() > MAX_SEGMENT_BYTES {
                let segment;
                (segment, remainder) = remainder.split_at(MAX_SEGMENT_BYTES);
                transport.send(destination, SEGMENT_TAG, segment, &mut poll)?;
            }
            transport.send(destination, LAST_SEGMENT_TAG, remainder, &mut poll)
        })
    }

    /// Fills `data` with the next message from `source`. Returns false, with `data` unmodified, if
    /// none can arrive because `source` waits for this rank in a validation round.
    pub(crate) fn try_receive(&self, source: usize, data: &mut [u8]) -> Result<bool> {
        let wait = |transport: &dyn Transport| {
            self.mailbox.borrow_mut().wait_for_message(transport, source)
        };
        match self.communicate(wait)? {
            None => Ok(false),
            Some(Message { byte_count, .. }) if byte_count != data.len() => {
                Err(Error::MessageLength { rank: source, expected: data.len(), actual: byte_count })
            }
            Some(Message { bytes, .. }) if bytes.len() != data.len() => {
                Err(Error::OutOfMemory { argument: "data", bytes: data.len() })
            }
            Some(Message { bytes, .. }) => {
                data.copy_from_slice(&bytes);
                Ok(true)
            }
        }
    }

    /// The collective of one validation round. It serves point-to-point traffic while it waits.
    pub(super) fn allreduce_max(&self, words: ValidationWords) -> Result<ValidationWords> {
        self.communicate(|transport| {
            let mut mailbox = self.mailbox.borrow_mut();
            if !mailbox.subscriptions.is_empty() {
                // Consume old notifications before the round tags wrap around.
                mailbox.poll(transport);
            }
            let maxima = transport.allreduce_max(words, &mut || {
                mailbox.poll(transport);
                mailbox.notify_subscribers(transport);
            })?;
            mailbox.round += 1;
            Ok(maxima)
        })
    }

    /// Receives every message in flight, as MPI requires before a communicator is freed. This is
    /// collective: each rank enters the barrier once its own messages have been received.
    pub(super) fn drain_messages(&self) -> Result<()> {
        let transport = &*self.transport;
        let mut poll = || self.mailbox.borrow_mut().poll(transport);
        transport.flush_notifications(&mut poll)?;
        transport.barrier(&mut poll)
    }
}
