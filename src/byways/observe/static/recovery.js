// The sections on repair and on `--resume`.

import { age, bytes, make, number, part, plural, show, table } from "./parts.js";

const note = (className, text) => make("p", className, text);

export function drawRepair({ repair, memory }) {
  part("repair-section").hidden = !repair;
  if (!repair) return;
  const heads = ["Repaired", "Time lost", "Failed", "Under way", "Kept on the head", "On workers", "In scratch"];
  const row = [
    number(repair.repairs), `${repair.seconds_lost.toFixed(1)} s`,
    make("span", repair.failures ? "lost" : "", number(repair.failures)), number(repair.under_way),
    `${plural(repair.orders, "operation")}, ${bytes(repair.upload_bytes + repair.callback_bytes)}`,
    bytes(memory.copies), bytes(repair.scratch_bytes),
  ];
  const waits = repair.state === "running"
    ? repair.waiting.map(({ slice, seconds_left: left }) =>
      `Clients wait for slice ${slice}${left === null ? "" : `, ${Math.round(left)} s more`}.`)
    : [`The job is ${repair.state}. Its clients wait until it is resumed.`];
  const notes = [
    repair.failures && note("lost",
      `${plural(repair.failures, "repair")} failed, and lost ${plural(repair.arrays_lost, "array")} ` +
      `(${bytes(repair.bytes_lost)}). In the last, ${repair.last_failure}.`),
    ...waits.map((text) => note("waiting", text)),
    repair.trouble && note("lost", `Some arrays have no safe copy: ${repair.trouble}`),
  ];
  show("repair", table(heads, [row]), ...notes.filter(Boolean));
}

export function drawResume({ resume }) {
  part("resume-section").hidden = !resume;
  if (!resume) return;
  const { first_difference: first, computed_again: again, saved_seconds_ago: ago } = resume;
  const heads = ["Calls skipped", "Computed after all", "Other calls", "Calls saved", "Snapshot", "Saved"];
  const counts = [resume.skipped, resume.recomputed, resume.computed, resume.saved_calls];
  const snapshot = resume.saved_calls || resume.saved_bytes
    ? [bytes(resume.saved_bytes), ago === null ? "by an earlier run" : `${age(ago)} ago`] : ["none yet", ""];
  const notes = [
    note("faint", `The run is stored in ${resume.location}.`),
    first && note("", `The first call that was not there is call ${number(first.call)} (${first.program}), ${first.reason}.`),
    again && note("", `The next run may compute ${plural(again.calls, "call")} again, because of ${again.for}.`),
    resume.trouble && note("lost", `The run is unprotected, since it cannot be saved: ${resume.trouble}`),
  ];
  show("resume", table(heads, [[...counts.map(number), ...snapshot]]), ...notes.filter(Boolean));
}
