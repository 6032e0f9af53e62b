/** Draws each batch's time by phase, and its memory below. */
function showBatches(canvas, batches, onClick) {
  const [TIMES, MEMORY, TITLE] = [130, 50, 20];
  const firsts = runningTotals(batches.sizes);
  const total = firsts.at(-1);
  const longest = Math.max(...batches.longest) || 1;
  const xOf = (index) => (index / total) * canvas.clientWidth;

  /** The group at a pixel. Where several share it, that is the one with the slowest batch. */
  function groupAt(x) {
    const [first, last] = [x, x + 0.999].map((it) =>
      clamp(floorIndex(firsts, (it / canvas.clientWidth) * total), 0, batches.sizes.length - 1),
    );
    let found = first;
    for (let at = first; at <= last; at++) if (batches.longest[at] > batches.longest[found]) found = at;
    return found;
  }

  function drawTimes(pen) {
    const [base, scale] = [TITLE + TIMES, TIMES / longest];
    write(pen, `time, from 0 to ${seconds(longest)}`, 0, TITLE - 6);
    fill(pen, FAINT, 0, TITLE, canvas.clientWidth, TIMES);
    for (let x = 0; x < canvas.clientWidth; x++) {
      const group = groupAt(x);
      if (xOf(1) > 5 && x + 1 >= xOf(firsts[group + 1])) continue; // a gap between wide bars
      fill(pen, "rgba(128, 128, 128, 0.35)", x, base, 1, -batches.longest[group] * scale);
      fill(pen, batches.rest, x, base, 1, -batches.seconds[group] * scale);
      let y = base;
      for (const [, colour, times] of batches.phases) {
        const height = Math.min(times[group] * scale, y - TITLE);
        fill(pen, colour, x, y, 1, -height);
        y -= height;
      }
    }
  }

  function drawMemory(pen, [name, values], y) {
    const known = values.filter(Boolean);
    const [low, high] = [Math.min(...known), Math.max(...known)];
    const range = Math.max(high - low, 0.02 * high); // so that noise stays flat
    write(pen, `${name}, from ${bytes(low)} to ${bytes(high)}`, 0, y + TITLE - 6);
    fill(pen, FAINT, 0, y + TITLE, canvas.clientWidth, MEMORY);
    pen.beginPath();
    values.forEach((value, at) => {
      const level = y + TITLE + MEMORY - 3 - ((value - low) / range) * (MEMORY - 6);
      if (value) [at, at + 1].forEach((edge) => pen.lineTo(xOf(firsts[edge]), level));
    });
    Object.assign(pen, { strokeStyle: "#CC79A7", lineWidth: 2 }).stroke();
  }

  keepDrawn(() => {
    const bottom = TITLE + TIMES + batches.memory.length * (TITLE + MEMORY);
    const pen = penFor(canvas, bottom + 20);
    drawTimes(pen);
    batches.memory.forEach((it, at) => drawMemory(pen, it, TITLE + TIMES + at * (TITLE + MEMORY)));
    const name = (index) => {
      const group = floorIndex(firsts, index);
      const number = count(batches.numbers[group] + index - firsts[group]);
      return batches.passes ? `pass ${batches.passes[group]}: ${number}` : number;
    };
    for (const index of ticks(0, total - 0.5, canvas.clientWidth / 110, 1)) {
      write(pen, name(index), xOf(index + 0.5), bottom + 15, { centred: true });
    }
  });

  withTip(canvas, ({ offsetX }) => {
    const group = groupAt(offsetX);
    const several = batches.sizes[group] > 1 ? ` each, and ${seconds(batches.longest[group])} at most` : "";
    return [
      `${batchName(batches, group)}: ${seconds(batches.seconds[group])}${several}`,
      ...batches.phases.map(([name, , times]) => times[group] && `${name}: ${seconds(times[group])}`),
      ...batches.memory.map(([name, values]) => values[group] && `${name}: ${bytes(values[group])}`),
    ];
  });
  canvas.onclick = ({ offsetX }) => onClick(groupAt(offsetX));
}
