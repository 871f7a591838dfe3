// Drives the broker at AMQP_URL with amqplib, as a Node.js service would. CA_FILE, CERT_FILE and KEY_FILE make it log
// in by certificate.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";

import amqp from "amqplib";

const { AMQP_URL, CA_FILE, CERT_FILE, KEY_FILE } = process.env;
const tls = CA_FILE && {
  ca: [readFileSync(CA_FILE)],
  cert: readFileSync(CERT_FILE),
  key: readFileSync(KEY_FILE),
  credentials: amqp.credentials.external(),
};
const connection = await amqp.connect(AMQP_URL, tls);
after(() => connection.close());

/** Resolves with the first `count` messages of a queue, each acknowledged as it comes. */
function receive(channel, queue, count) {
  const messages = [];
  return new Promise((resolve) => {
    channel.consume(queue, (message) => {
      channel.ack(message);
      if (messages.push(message) === count) resolve(messages);
    });
  });
}

test("a work queue delivers confirmed messages in order", async () => {
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue("work", { durable: true });
  const bodies = Array.from({ length: 1000 }, (_, number) => `job ${number}`);
  for (const body of bodies) channel.sendToQueue("work", Buffer.from(body), { persistent: true });
  await channel.waitForConfirms();
  await channel.prefetch(20);
  const messages = await receive(channel, "work", bodies.length);
  assert.deepEqual(messages.map((message) => String(message.content)), bodies);
});

test("a large message keeps its body and its headers", async () => {
  const channel = await connection.createChannel();
  const { queue } = await channel.assertQueue("", { exclusive: true });
  await channel.bindQueue(queue, "amq.topic", "photo.*");
  const headers = { small: -1, large: 2 ** 40, ratio: 0.5, raw: Buffer.from([0, 255]), list: ["a", { b: null }] };
  const body = Buffer.alloc(1_000_000, "lepus");
  channel.publish("amq.topic", "photo.new", body, { headers });
  const [message] = await receive(channel, queue, 1);
  assert.deepEqual(message.properties.headers, headers);
  assert.ok(message.content.equals(body));
});

test("an unroutable mandatory message comes back", async () => {
  const channel = await connection.createChannel();
  channel.publish("amq.direct", "nobody", Buffer.from("lost"), { mandatory: true });
  const [message] = await once(channel, "return");
  assert.equal(message.fields.replyCode, 312);
});

test("a rejected message arrives with a readable x-death", async () => {
  const channel = await connection.createChannel();
  await channel.assertQueue("parked");
  await channel.assertQueue("risky", { deadLetterExchange: "", deadLetterRoutingKey: "parked" });
  await channel.consume("risky", (message) => channel.reject(message, false));
  channel.sendToQueue("risky", Buffer.from("poison"));
  const [message] = await receive(channel, "parked", 1);
  const [death] = message.properties.headers["x-death"];
  assert.deepEqual([death.queue, death.reason, death.count, death.time["!"]], ["risky", "rejected", 1, "timestamp"]);
});

test("a failed check closes only its channel", async () => {
  const channel = await connection.createChannel();
  channel.on("error", () => {});
  await assert.rejects(channel.checkQueue("absent"), { code: 404 });
  await (await connection.createChannel()).checkExchange("amq.direct");
});
