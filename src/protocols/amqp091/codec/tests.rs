//! Round trips, known encodings, and bytes that no well-behaved peer would send.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;
use crate::message::{MAX_TABLE_DEPTH, Properties, Table, TableView, Value, ValueView};

fn bytes(max: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=max)
}

fn table_of(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Table> {
    vec((bytes(6), values), 0..5).prop_map(Table::from_iter)
}

fn table() -> impl Strategy<Value = Table> {
    let leaf = (0..15usize, any::<u64>(), bytes(8)).prop_map(|(kind, bits, bytes)| {
        let values = [
            Value::Bool(bits % 2 == 1),
            Value::I8(bits as i8),
            Value::U8(bits as u8),
            Value::I16(bits as i16),
            Value::U16(bits as u16),
            Value::I32(bits as i32),
            Value::U32(bits as u32),
            Value::I64(bits as i64),
            Value::F32(f32::from_bits(bits as u32)),
            Value::F64(f64::from_bits(bits)),
            Value::Decimal {
                scale: (bits >> 32) as u8,
                value: bits as u32,
            },
            Value::String(bytes.clone()),
            Value::Bytes(bytes),
            Value::Timestamp(bits),
            Value::Void,
        ];
        values[kind].clone()
    });
    table_of(leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::Array),
            table_of(inner).prop_map(Value::Table)
        ]
    }))
}

fn all_ids() -> impl Iterator<Item = MethodId> {
    (10..=90)
        .flat_map(|class| (10..=120).map(move |method| MethodId { class, method }))
        .filter(|id| id.name().is_some())
}

fn payload(id: MethodId, fields: &[u8]) -> Vec<u8> {
    [&id.class.to_be_bytes(), &id.method.to_be_bytes(), fields].concat()
}

fn written(method: Method) -> Vec<u8> {
    let mut out = Vec::new();
    method.write(7, &mut out);
    let (frame, used) = Frame::parse(&out, 0).unwrap().unwrap();
    assert_eq!(
        (frame.kind, frame.channel, used),
        (FrameKind::Method, 7, out.len())
    );
    frame.payload.to_vec()
}

/// Tables and arrays in turn, `depth` in all.
fn nested(depth: usize) -> Table {
    let wrap = |value, level| {
        if level % 2 == 0 {
            Value::Array(vec![value])
        } else {
            Table::from([("k", value)]).into()
        }
    };
    Table::from([("k", (1..depth).fold(Value::Void, wrap))])
}

proptest! {
    #[test]
    fn tables_survive_the_wire_and_storage(table in table()) {
        let encoded = table.encoded();
        let parsed = TableView::parse(encoded.view().as_bytes()).unwrap();
        prop_assert_eq!(&parsed.to_table(), &table);
        let stored = postcard::to_stdvec(&table).unwrap();
        prop_assert_eq!(&postcard::from_bytes::<Table>(&stored).unwrap(), &table);
        for (name, _) in table.iter() {
            let found = encoded.view().get(name).map(ValueView::to_value);
            prop_assert_eq!(found, table.get(name).cloned());
        }
    }

    #[test]
    fn a_damaged_table_is_refused_or_read_whole(
        table in table(),
        at: prop::sample::Index,
        byte: u8,
        cut in 0..3usize,
    ) {
        let mut entries = table.encoded().view().as_bytes().to_vec();
        entries.truncate(entries.len().saturating_sub(cut));
        if !entries.is_empty() {
            *at.get_mut(&mut entries) = byte;
        }
        if let Ok(view) = TableView::parse(&entries) {
            prop_assert_eq!(view.to_table().encoded().view().as_bytes().len(), entries.len());
        }
    }

    #[test]
    fn properties_survive(
        texts in vec(option::of(bytes(20)), 10),
        headers in option::of(table()),
        (delivery_mode, priority, timestamp) in any::<(Option<u8>, Option<u8>, Option<u64>)>(),
    ) {
        let text = |index: usize| texts[index].as_deref();
        let bare = Properties {
            content_type: text(0),
            content_encoding: text(1),
            headers: None,
            delivery_mode,
            priority,
            correlation_id: text(2),
            reply_to: text(3),
            expiration: text(4),
            message_id: text(5),
            timestamp,
            kind: text(6),
            user_id: text(7),
            app_id: text(8),
            cluster_id: text(9),
        };
        let mut out = Vec::new();
        bare.encode_with_headers(headers.as_ref(), &mut out);
        let parsed = Properties::parse(&out).unwrap();
        prop_assert_eq!(Properties { headers: None, ..parsed }, bare);
        prop_assert_eq!(parsed.headers.map(TableView::to_table), headers);
        prop_assert!(Properties::parse(&out[..out.len() - 1]).is_err());
    }

    #[test]
    fn content_is_split_to_fit_and_parses_only_when_whole(
        body in bytes(200),
        frame_max in 22..90u32,
    ) {
        let mut out = Vec::new();
        write_content(3, &[0, 0], &body, frame_max, &mut out);
        let mut rest = &out[..];
        let mut payloads = Vec::new();
        while let Some((frame, used)) = Frame::parse(rest, frame_max).unwrap() {
            prop_assert!(used <= frame_max as usize);
            for length in 0..used {
                prop_assert_eq!(Frame::parse(&rest[..length], frame_max), Ok(None));
            }
            payloads.push(frame.payload);
            rest = &rest[used..];
        }
        let header = ContentHeader { body_bytes: body.len() as u64, properties: &[0, 0] };
        prop_assert_eq!(ContentHeader::parse(payloads[0]), Ok(header));
        prop_assert_eq!((payloads[1..].concat(), rest.len()), (body, 0));
    }

    #[test]
    fn arbitrary_bytes_are_parsed_or_end_the_connection(
        input in vec(prop_oneof![0..4u8, any::<u8>()], 0..48),
    ) {
        let errors = [
            Frame::parse(&input, 4096).err(),
            Method::parse(&input).err(),
            ContentHeader::parse(&input).err(),
            Properties::parse(&input).err().map(AmqpError::from),
            TableView::parse(&input).err().map(AmqpError::from),
        ];
        prop_assert!(errors.iter().flatten().all(|error| error.code.closes_connection()));
    }
}

#[test]
fn every_method_that_parses_survives_being_written() {
    let mut random = fastrand::Rng::with_seed(1);
    assert_eq!(all_ids().count(), 66);
    for id in all_ids() {
        let mut parsed = 0;
        for _ in 0..100 {
            // Mostly zeros, so that lengths are short and some prefix is likely to be a method.
            let fields = [(); 32].map(|()| match random.u8(..8) {
                0 => random.u8(..4),
                1 => random.u8(..),
                _ => 0,
            });
            let payload = payload(id, &fields);
            for method in
                (0..payload.len()).filter_map(|length| Method::parse(&payload[..length]).ok())
            {
                assert_eq!(
                    (method.id(), Method::parse(&written(method))),
                    (id, Ok(method))
                );
                parsed += 1;
            }
        }
        assert!(parsed > 0, "{id}");
    }
}

#[test]
fn methods_have_the_layout_of_the_specification() {
    let declare = Method::QueueDeclare {
        queue: "q",
        passive: false,
        durable: true,
        exclusive: false,
        auto_delete: true,
        nowait: true,
        arguments: TableView::parse(b"\x01nb\x05").unwrap(),
    };
    let deliver = Method::BasicDeliver {
        consumer_tag: b"c",
        delivery_tag: 2,
        redelivered: true,
        exchange: "",
        routing_key: b"\xff",
    };
    for (method, bytes) in [
        (
            declare,
            &b"\0\x32\0\x0a\0\0\x01q\x1a\0\0\0\x04\x01nb\x05"[..],
        ),
        (
            deliver,
            b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\0\x02\x01\0\x01\xff",
        ),
        (
            Method::ConnectionOpen { virtual_host: "/" },
            b"\0\x0a\0\x28\x01/\0\0",
        ),
        (Method::ExchangeUnbindOk, b"\0\x28\0\x33"),
    ] {
        assert_eq!(
            (written(method).as_slice(), Method::parse(bytes)),
            (bytes, Ok(method))
        );
    }
}

#[test]
fn nesting_is_accepted_up_to_the_limit() {
    let parse = |table: &Table| TableView::parse(table.encoded().view().as_bytes()).map(drop);
    let deepest = nested(MAX_TABLE_DEPTH);
    let too_deep = nested(MAX_TABLE_DEPTH + 1);
    assert_eq!((parse(&deepest), deepest.check_limits()), (Ok(()), Ok(())));
    for error in [parse(&too_deep), too_deep.check_limits()] {
        assert!(error.unwrap_err().text.contains("nested more than 64 deep"));
    }
}

#[test]
fn errors_name_their_cause() {
    let publish = |fields| Method::parse(&payload(MethodId::BASIC_PUBLISH, fields)).err();
    for (error, text) in [
        (
            Frame::parse(b"\x09\0\0\0\0\0\0", 0).err(),
            "FRAME_ERROR - unknown frame type 9",
        ),
        (
            Frame::parse(b"\x03\0\0\xff\xff\xff\xff", 4096).err(),
            "4294967295 bytes exceeds the frame_max of 4096",
        ),
        (
            Frame::parse(b"\x08\0\0\0\0\0\0\0", 0).err(),
            "invalid frame end marker 0x00",
        ),
        (
            Method::parse(b"\0\x3c\x03\xe7").err(),
            "unknown method 999 of class 60",
        ),
        (
            publish(b"\0\0\x05ab"),
            "malformed basic.publish: it ends in the middle of a field",
        ),
        (publish(b"\0\0\x01\xff\0\0"), "not valid UTF-8"),
        (publish(b"\0\0\0\0\0\0"), "left over"),
        (
            ContentHeader::parse(&[0, 50, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]).err(),
            "UNEXPECTED_FRAME",
        ),
        (
            Properties::parse(b"\0\x01").err().map(AmqpError::from),
            "14 properties",
        ),
        (
            TableView::parse(b"\x01kZ").err().map(AmqpError::from),
            "unknown type 'Z'",
        ),
        (
            TableView::parse(b"\x01kS\xff\xff\xff\xff")
                .err()
                .map(AmqpError::from),
            "ends in the middle",
        ),
    ] {
        assert!(
            error
                .as_ref()
                .is_some_and(|error| error.to_string().contains(text)),
            "{error:?} lacks {text}"
        );
    }
}

#[test]
fn long_text_is_cut_between_characters() {
    let long = "ą".repeat(200);
    assert_eq!(
        AmqpError::new(ReplyCode::NotFound, format!("x{long}")).reply_text(),
        format!("NOT_FOUND - x{}...", &long[..238])
    );
    let cut = written(Method::QueueDeclareOk {
        queue: &long,
        message_count: 1,
        consumer_count: 2,
    });
    assert_eq!(
        Method::parse(&cut),
        Ok(Method::QueueDeclareOk {
            queue: &long[..254],
            message_count: 1,
            consumer_count: 2
        })
    );
}

#[test]
fn integers_read_alike_in_every_width() {
    let entries = b"\0b\x07\0B\x07\0s\0\x07\0u\0\x07\0I\0\0\0\x07\0i\0\0\0\x07\
        \0l\0\0\0\0\0\0\0\x07\0L\0\0\0\0\0\0\0\x07";
    let values = TableView::parse(entries)
        .unwrap()
        .iter()
        .map(|(_, value)| (value.as_i64(), value.to_value().as_i64()));
    assert_eq!(values.collect::<Vec<_>>(), [(Some(7), Some(7)); 8]);
}

#[test]
fn insert_and_remove_leave_no_repeated_name_behind() {
    let repeated = Table::from([("a", 1.into()), ("b", 2.into()), ("a", 3.into())]);
    let mut replaced = repeated.clone();
    let mut removed = repeated;
    replaced.insert("a", 4.into());
    assert_eq!(replaced, Table::from([("a", 4.into()), ("b", 2.into())]));
    assert_eq!(
        (removed.remove("a"), removed),
        (Some(1.into()), Table::from([("b", 2.into())]))
    );
}

proptest! {
    #[test]
    fn quick_deliver_is_what_the_table_of_methods_writes(
        channel: u16,
        consumer_tag in vec(any::<u8>(), 0..256),
        delivery_tag: u64,
        redelivered: bool,
        exchange in ".{0,60}",
        routing_key in vec(any::<u8>(), 0..256),
    ) {
        let mut expected = Vec::new();
        let method = Method::BasicDeliver {
            consumer_tag: &consumer_tag,
            delivery_tag,
            redelivered,
            exchange: &exchange,
            routing_key: &routing_key,
        };
        method.write(channel, &mut expected);

        let mut written = Vec::new();
        let fields = DeliverFields { consumer_tag: &consumer_tag, delivery_tag, redelivered };
        let message = crate::message::Message {
            exchange: &exchange,
            routing_key: &routing_key,
            ..Default::default()
        };
        write_deliver(channel, fields, &message, &mut written);
        prop_assert_eq!(written, expected);
    }
}
