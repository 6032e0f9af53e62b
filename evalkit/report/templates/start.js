const data = JSON.parse(document.getElementById("data").textContent);
const timeline = document.getElementById("timeline");
const { pick, pickBatch } = showTimeline(timeline, data.timeline, data.batches);

if (data.batches) {
  showBatches(document.querySelector("#batches canvas"), data.batches, (group) => {
    pickBatch(group);
    timeline.scrollIntoView({ block: "nearest" });
  });
}
showFlame(document.getElementById("flame"), data.flame);

// A link's own jump does the scrolling, so that the browser's Back returns to the row.
for (const link of document.querySelectorAll("a[data-stretch]")) {
  const row = link.closest("tr");
  const words = row ? [...row.cells].slice(0, 3).map((it) => it.textContent.trim()) : [];
  link.onclick = () => {
    pick(JSON.parse(link.dataset.stretch), words.filter(Boolean).join(", ") || "the finding");
    setTimeout(() => timeline.querySelector("canvas").focus({ preventScroll: true }));
  };
  row?.classList.add("leads");
  row?.addEventListener("click", ({ target }) => {
    if (target !== link && getSelection().isCollapsed) link.click();
  });
}

for (const button of document.querySelectorAll(".fix button, .edit button")) {
  // The fix is selected too, for a browser that keeps its clipboard from a page.
  button.onclick = async () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard?.writeText(button.previousElementSibling.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
}
