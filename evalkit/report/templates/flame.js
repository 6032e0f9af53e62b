/** Draws the call tree, with each function below its caller and as wide as its time. */
function showFlame(section, rows) {
  const [ROW, DEPTH] = [22, 16]; // pixels, and rows below the one that was clicked
  const frames = section.querySelector(".frames");
  const root = { depth: -1, left: 0, used: 0 };
  const path = [root];
  const nodes = rows.map(([depth, name, place, time, colour]) => {
    const parent = path[depth];
    const node = { depth, name, place, time, colour, parent, left: parent.left + parent.used, used: 0 };
    parent.used += time;
    return (path[depth + 1] = node);
  });
  root.time = root.used;
  const within = (node, outer) => node === outer || (!!node.parent && within(node.parent, outer));
  const nodeOf = new WeakMap();
  let focus = root;

  function frame(node) {
    const button = document.createElement("button");
    const isCaller = node.depth < focus.depth;
    button.textContent = node.name;
    Object.assign(button.style, {
      top: `${node.depth * ROW}px`,
      left: isCaller ? 0 : `${(100 * (node.left - focus.left)) / focus.time}%`,
      width: isCaller ? "100%" : `${(100 * node.time) / focus.time}%`,
      background: `color-mix(in srgb, ${node.colour} ${node.depth ? 35 : 55}%, Canvas)`,
    });
    button.onclick = () => draw(node);
    nodeOf.set(button, node);
    return button;
  }

  function draw(node) {
    focus = node;
    const isVisible = (it) => it.time > 0.004 * focus.time && it.depth <= focus.depth + DEPTH;
    const shown = nodes.filter((it) => within(focus, it) || (isVisible(it) && within(it, focus)));
    frames.replaceChildren(...shown.map(frame));
    frames.style.height = `${ROW * (1 + Math.max(0, ...shown.map((it) => it.depth)))}px`;
  }

  withTip(frames, ({ target }) => {
    const node = nodeOf.get(target);
    const share = node?.depth ? `, ${percent(node.time / node.parent.time)} of ${node.parent.name}` : "";
    return node ? [node.name, node.place, `${node.depth ? "~" : ""}${seconds(node.time)}${share}`] : [];
  });
  section.querySelector(".controls button").onclick = () => draw(root);
  draw(root);
}
