// The full model: its progress, its report, its masks and its ONNX file.

import { change } from "./api.js";
import { byId, control, dialog, state } from "./state.js";

const DONE = { train: "The model is trained.", masks: "The masks are written.", onnx: "The ONNX file is written." };
let wasTraining = false;

export const startJob = (task) => change("/job", { task, seconds: Number(control("seconds").value) });

export function showReport() {
  if (!state.server.result) return;
  byId("report").querySelector("iframe").src = "/report";
  dialog("report").showModal();
}

function showJob({ task, status, elapsed, seconds, said }) {
  const bar = document.querySelector("progress");
  if (task === "train" && elapsed < seconds) bar.value = elapsed / seconds;
  else bar.removeAttribute("value");
  byId("running").hidden = status !== "running";
  byId("said").textContent = { done: DONE[task], cancelled: "Cancelled. Your strokes are kept." }[status] ?? said;
  byId("said").className = status;
  if (wasTraining && status === "done") showReport();
  wasTraining = task === "train" && status === "running";
}

export function showTraining() {
  const { job, result, painted } = state.server;
  const isRunning = job?.status === "running";
  control("train").disabled = isRunning || !Object.keys(painted).length;
  byId("job").hidden = !job;
  byId("result").hidden = !result || (isRunning && job.task === "train");
  if (job) showJob(job);
  if (!result) return;
  byId("result-folder").textContent = `All of it is in ${result.folder}`;
  for (const task of ["masks", "onnx"]) {
    const isReady = result[task] && (job?.task !== task || job.status === "done");
    Object.assign(byId(`make-${task}`), { hidden: isReady, disabled: isRunning });
    byId(`get-${task}`).hidden = !isReady;
  }
}
