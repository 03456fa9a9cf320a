// A reply's `timings` as a waterfall, with a row for each stage of each attempt.

import { bar, byId, duration, element, size } from "./dom.js";

const STAGES = {
  prepare: ["Prepare prompt", "router"],
  preprocess: ["Read images", "encoder"],
  queue: ["Queue", "waiting"],
  encode: ["Encode", "encoder"],
  prefill_queue: ["Wait for prefill", "waiting"],
  prefill: ["Prefill", "prefill"],
  transfer: ["Transfer", "transfer"],
  decode: ["Decode", "decode"],
};

const sum = (timings, field) => timings.reduce((total, timing) => total + timing[field], 0);

export function showTimeline(timings, roundTrip) {
  const whole = Math.max(...timings.map(({ start, seconds }) => start + seconds));
  const attemptOf = (timing) => (timing.stage === "prepare" ? 0 : timing.attempt);
  const rows = Map.groupBy(timings, (timing) => [timing.stage, timing.worker, attemptOf(timing)].join(" "));
  const parts = [];
  let attempt = 1;
  for (const row of rows.values()) {
    const { stage, worker } = row[0];
    const [name, colour] = STAGES[stage];
    const bytes = sum(row, "bytes");
    if (attemptOf(row[0]) > attempt) parts.push(element("h4", "", `Attempt ${(attempt = row[0].attempt)}`));
    parts.push(
      element(
        "div",
        `stage ${colour}`,
        element("span", "name", name, bytes && element("span", "note", ` ${size(bytes)}`)),
        element("span", "note code", worker || "router"),
        element("div", "track", ...row.map(({ start, seconds }) => bar("", start / whole, seconds / whole))),
        element("span", "time", duration(sum(row, "seconds"))),
      ),
    );
  }
  const total = `${duration(whole)} in the cluster, ${duration(roundTrip)} as this page saw it`;
  byId("timeline").replaceChildren(...parts, element("p", "note total", total));
}
