// The full model: its progress, its report, its masks and its ONNX file. Nothing here opens or takes the focus by itself.

import { change } from "./api.js";
import { byId, control, dialog, element, state, write } from "./state.js";

const warning = element("p", { id: "masks-warning", role: "status" });
byId("result-folder").before(warning);

export const startJob = (task) => change("/job", { task, seconds: Number(control("seconds").value) });

export function showReport() {
  if (!state.server.result) return;
  byId("report").querySelector("iframe").src = "/report";
  dialog("report").showModal();
}

function showJob({ status, said, fraction }) {
  const bar = byId("job").querySelector("progress");
  if (fraction) bar.value = fraction;
  else bar.removeAttribute("value");
  byId("running").hidden = status !== "running";
  write(byId("said"), said);
  Object.assign(byId("said"), { className: status, role: "status" });
}

export function showTraining() {
  const { job, result, painted } = state.server;
  const isRunning = job?.status === "running";
  control("train").disabled = isRunning || !Object.keys(painted).length;
  byId("job").hidden = !job;
  byId("result").hidden = !result || (isRunning && job.task === "train");
  if (job) showJob(job);
  if (!result) return;
  write(byId("result-folder"), `All of it is in ${result.folder}`);
  write(warning, result.warning);
  warning.hidden = !result.warning || isRunning;
  for (const task of ["masks", "onnx"]) {
    const isReady = result[task] && !(isRunning && job.task === task);
    Object.assign(byId(`make-${task}`), { hidden: isReady, disabled: isRunning });
    byId(`get-${task}`).hidden = !isReady;
  }
}
