/** Draws the lanes. Returns functions that pick out a stretch, and a group of batches. */
function showTimeline(section, { wall, loop, labels, keys, lanes }, batches) {
  const canvas = section.querySelector("canvas");
  const NAME = 16;
  const bar = lanes.length <= 6 ? 24 : 16;
  const top = batches ? NAME + 20 : 0;
  const bottom = top + lanes.length * (NAME + bar);
  let [from, to] = loop ?? [0, wall];
  let picked = null; // all else is drawn pale
  const caption = section.querySelector("#picked");

  for (const lane of lanes) {
    lane.edges = runningTotals(lane.widths).map((it) => it / 1e9);
    lane.stretches = runningTotals(lane.steps).slice(1);
  }
  const xOf = (time) => ((time - from) / (to - from)) * canvas.clientWidth;
  const timeOf = (x) => from + (x / canvas.clientWidth) * (to - from);

  /** Calls `visit(key, share, start, end)` for each piece between two times. */
  function eachPiece(lane, low, high, visit) {
    const first = floorIndex(lane.stretches, floorIndex(lane.edges, low) - 1) + 1;
    for (let at = first; at < lane.keys.length; at++) {
      const stretch = lane.stretches[at];
      if (lane.edges[stretch] > high) break;
      visit(lane.keys[at], lane.thousandths[at] / 1000, lane.edges[stretch], lane.edges[stretch + 1]);
    }
  }

  function isPale(lane, key, start, end) {
    if (!picked) return false;
    const isElsewhere = (picked.lane ?? lane.index) !== lane.index || picked.keys?.has(key) === false;
    return isElsewhere || end <= picked.start + 1e-9 || start >= picked.end - 1e-9;
  }

  /** Names each run of one label that has room for it. A sampled phase is a run of many spans. */
  function nameSpans(pen, lane, y) {
    const runs = [];
    eachPiece(lane, from, to, (key, share, start, end) => {
      if (share < 1 || isPale(lane, key, start, end)) return;
      const last = runs.at(-1);
      if (last?.key === key && last.end === start) last.end = end;
      else runs.push({ key, start, end });
    });
    for (const { key, start, end } of runs) {
      const [left, right] = [Math.max(xOf(start), 0) + 4, Math.min(xOf(end), canvas.clientWidth) - 4];
      const [name, colour] = labels[key];
      if (right - left > 20) write(pen, name, left, y, { room: right - left, ink: inkOn(colour) });
    }
  }

  // Each column of pixels is a stack of the shares of its time, so no short span is lost.
  function drawLane(pen, lane, y) {
    const width = canvas.clientWidth;
    const columns = new Map();
    eachPiece(lane, from, to, (key, share, start, end) => {
      const colour = labels[key][1] + (isPale(lane, key, start, end) ? "33" : "");
      if (!columns.has(colour)) columns.set(colour, new Float32Array(width));
      const [shares, left, right] = [columns.get(colour), xOf(start), Math.min(xOf(end), width)];
      for (let x = Math.max(0, Math.floor(left)); x < right; x++) {
        shares[x] += share * (Math.min(right, x + 1) - Math.max(left, x));
      }
    });
    write(pen, lane.name, 0, y + NAME - 4);
    fill(pen, FAINT, 0, y + NAME, width, bar);
    const stacked = new Float32Array(width);
    for (const colour of [...columns.keys()].sort()) {
      pen.beginPath();
      columns.get(colour).forEach((share, x) => {
        if (share) pen.rect(x, y + NAME + stacked[x] * bar, 1, share * bar);
        stacked[x] += share;
      });
      pen.fillStyle = colour;
      pen.fill();
    }
    nameSpans(pen, lane, y + NAME + bar / 2 + 4);
  }

  function drawBatches(pen) {
    write(pen, "batch", 0, NAME - 4);
    const numbers = []; // written last, so that no later batch covers one
    let free = 0; // the first pixel that no number has taken
    for (let at = Math.max(0, floorIndex(batches.starts, from)); batches.starts[at] < to; at++) {
      const [left, right] = [Math.max(0, xOf(batches.starts[at])), xOf(batches.ends[at])];
      const number = count(batches.numbers[at]);
      const width = pen.measureText(number).width;
      if (right <= 0) continue;
      fill(pen, `rgba(128, 128, 128, ${at % 2 ? 0.12 : 0.28})`, left, NAME, Math.min(right, canvas.clientWidth) - left, 18);
      if (left >= free && left + width + 2 < canvas.clientWidth) {
        numbers.push([number, left + 2]);
        free = left + width + (right - left > width + 6 ? 0 : 14);
      }
    }
    for (const [number, x] of numbers) write(pen, number, x, NAME + 13);
  }

  function draw() {
    const pen = penFor(canvas, bottom + 22);
    if (batches) drawBatches(pen);
    lanes.forEach((lane, at) => drawLane(pen, lane, top + at * (NAME + bar)));
    for (const [time, label] of timeTicks(from, to, canvas.clientWidth)) {
      fill(pen, "grey", xOf(time), bottom, 1, 5);
      write(pen, label, xOf(time), bottom + 18, { centred: true });
    }
    section.querySelector("output").textContent = `${seconds(to - from)} of ${seconds(wall)}`;
  }

  function show(start, length) {
    length = clamp(length, Math.min(1e-6, wall), wall);
    from = clamp(start, 0, wall - length);
    to = from + length;
    draw();
  }

  function zoom(factor, centre = (from + to) / 2) {
    show(centre - (centre - from) * factor, (to - from) * factor);
  }

  /** `codes` are the record's labels. Untimed code has none, and is the last of `labels`. */
  function pick([start, end, lane = null, codes = null], words) {
    const wanted = codes && new Set(codes.length ? codes.map((it) => keys[it]) : [labels.length - 1]);
    picked = { start, end, lane, keys: wanted };
    caption.firstChild.textContent = `Picked out: ${words}.`;
    caption.hidden = false;
    const margin = (end - start) * (lane === null ? 0.5 : 0.05);
    show(start - margin, end - start + 2 * margin);
  }

  function pickBatch(group) {
    pick([(batches.fetched ?? batches.starts)[group], batches.ends[group]], batchName(batches, group));
  }

  function clear() {
    [picked, caption.hidden] = [null, true];
    draw();
  }

  withTip(canvas, ({ offsetX, offsetY }) => {
    const [time, lines] = [timeOf(offsetX), []];
    const group = batches ? floorIndex(batches.starts, time) : -1;
    if (group >= 0 && time <= batches.ends[group]) {
      lines.push(`${batchName(batches, group)}: ${seconds(batches.seconds[group] * batches.sizes[group])}`);
    }
    const lane = lanes[Math.floor((offsetY - top) / (NAME + bar))];
    if (!lane) return lines;
    const doing = [];
    eachPiece(lane, time, time, (key, share, start, end) => {
      const [name, , sampled] = labels[key];
      const part = share < 1 ? `${percent(share)} of ` : "";
      doing.push(`${name}, ${part}${sampled ? "~" : ""}${seconds(end - start)}`);
    });
    return [...lines, `${lane.name}:`, ...(doing.length ? doing.slice(0, 8) : ["idle"])];
  });

  let grabbed = null; // the time under the pointer, while it drags
  canvas.onpointerdown = (event) => {
    grabbed = timeOf(event.offsetX);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onlostpointercapture = () => (grabbed = null);
  canvas.onpointermove = (event) => {
    if (grabbed !== null) show(from + grabbed - timeOf(event.offsetX), to - from);
  };
  canvas.ondblclick = (event) => zoom(0.25, timeOf(event.offsetX));
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a plain scroll moves the page
    event.preventDefault();
    zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100), timeOf(event.offsetX));
  };
  const pan = (share) => show(from + share * (to - from), to - from);
  const actions = {
    all: () => show(0, wall),
    loop: () => show(loop[0], loop[1] - loop[0]),
    slowest: () => pickBatch(batches.longest.indexOf(Math.max(...batches.longest))),
    clear,
    in: () => zoom(0.5),
    out: () => zoom(2),
  };
  const presses = {
    "+": actions.in,
    "-": actions.out,
    ArrowLeft: () => pan(-0.2),
    ArrowRight: () => pan(0.2),
    Escape: clear,
  };
  canvas.onkeydown = (event) => presses[event.key]?.();
  for (const button of section.querySelectorAll("button")) button.onclick = actions[button.name];
  keepDrawn(draw);
  return { pick, pickBatch };
}
