// TensorFlow.js behind gradcheck's command protocol. table.mjs has its function for each operator.
import { createInterface } from "node:readline";
import * as tf from "@tensorflow/tfjs";
import { ROWS, need } from "./table.mjs";

const ARRAYS = { float32: Float32Array, int32: Int32Array, int64: BigInt64Array, bool: Uint8Array };
const each = (table, change) => Object.fromEntries(Object.entries(table).map(([name, it]) => [name, change(it, name)]));

function decode({ dtype, shape, data }) {
  need(ARRAYS[dtype], `a tensor of ${dtype}`);
  const numbers = new ARRAYS[dtype](Uint8Array.from(Buffer.from(data, "base64")).buffer);
  return tf.tensor(Array.from(numbers, Number), shape, dtype.replace("int64", "int32"));
}
const encode = (it) => ({ dtype: it.dtype, shape: it.shape, data: Buffer.from(ARRAYS[it.dtype].from(it.dataSync()).buffer).toString("base64") });

function run({ nodes, outputs }, values) { // a changed attribute that the row does not read is unsupported
  for (const node of nodes) {
    const unread = new Set(node.changed);
    const attributes = new Proxy(node.attributes, { get: (all, name) => (unread.delete(name), all[name]) });
    try {
      const results = [ROWS[node.op](node.inputs.map((name, at) => node.settings[at] ?? values[name]), attributes)].flat();
      node.outputs.forEach((name, at) => need((values[name] = results[at]), `output ${at + 1} of ${node.op}`));
    } finally { need(!unread.size, `the attribute ${[...unread]}`); }
  }
  return Object.fromEntries(outputs.map((name) => [name, values[name]]));
}

function vjp(f, inputs, cotangents, wrt) { // it differentiates one tensor, so several outputs are joined
  let outputs;
  const joined = (table) => tf.concat(Object.keys(cotangents).map((name) => table[name].flatten()));
  const keeping = () => joined((outputs = each(f({ ...inputs }), (it) => tf.keep(it.clone()))));
  const { grads } = tf.engine().gradients(keeping, wrt.map((name) => inputs[name]), joined(cotangents), true);
  return { outputs, gradients: Object.fromEntries(wrt.map((name, at) => [name, grads[at] ?? tf.zerosLike(inputs[name])])) };
}

function answer({ kind, graph, inner, inputs, cotangents, wrt }) {
  if (kind === "start") {
    return { name: "tfjs", version: tf.version_core, modes: ["native"], graph: true, operators: Object.keys(ROWS), dtypes: ["float32"], nests: true };
  }
  const plain = (values) => run(graph, values);
  const nested = (values) => { // the outputs and their gradients, for a second derivative
    const found = vjp(plain, values, each(inner.cotangents, (name) => values[name]), Object.keys(inner.gradients));
    return { ...found.outputs, ...Object.fromEntries(Object.entries(inner.gradients).map(([x, name]) => [name, found.gradients[x]])) };
  };
  return each(vjp(inner ? nested : plain, each(inputs, decode), each(cotangents, decode), wrt), (table) => each(table, encode));
}

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  let reply;
  try { reply = answer(request); } catch ({ message }) {
    reply = /no counterpart|not found for|not (yet )?(supported|implemented)|only support/i.test(message) ? { unsupported: message } : { error: message };
  }
  process.stdout.write(JSON.stringify({ id: request.id, ...reply }) + "\n");
}
