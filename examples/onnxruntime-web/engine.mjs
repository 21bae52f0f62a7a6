// onnxruntime-web behind gradcheck's command protocol: one JSON request in, one JSON answer out.
import { createInterface } from "node:readline";
import * as ort from "onnxruntime-web";

console.log = console.error; // standard output is for answers alone
ort.env.wasm.numThreads = 1;

const ARRAYS = {
  float16: Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const MISSING = /NOT_IMPLEMENTED|Could not find an implementation|not a registered|No Op registered|unsupported|not supported|under development/i;

const each = (table, change) => Object.fromEntries(Object.entries(table).map(([name, it]) => [name, change(it)]));

function decode(tensor) {
  if (!ARRAYS[tensor?.dtype]) throw new Error(`unsupported input: ${tensor?.dtype ?? "no tensor"}`);
  const bytes = Uint8Array.from(Buffer.from(tensor.data, "base64")); // a copy, so that it is aligned
  return new ort.Tensor(tensor.dtype, new ARRAYS[tensor.dtype](bytes.buffer), tensor.shape);
}

function encode({ type, dims, data }) {
  const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  return { dtype: type, shape: dims, data: bytes.toString("base64") };
}

let session;

async function answer(request) {
  if (request.kind === "start") {
    return { name: "onnxruntime-web", version: ort.env.versions.web, modes: ["lowered"] };
  }
  if (request.model) { // left out when it is the last one again
    await session?.release();
    session = undefined;
    session = await ort.InferenceSession.create(Buffer.from(request.model, "base64"));
  }
  return { outputs: each(await session.run(each(request.inputs, decode)), encode) };
}

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  const reply = await answer(request).catch((error) => {
    if (error instanceof WebAssembly.RuntimeError) throw error; // its memory is spoilt, so end the process
    const why = String(error?.message ?? error);
    return MISSING.test(why) ? { unsupported: why } : { error: why };
  });
  process.stdout.write(JSON.stringify({ id: request.id, ...reply }) + "\n");
}
