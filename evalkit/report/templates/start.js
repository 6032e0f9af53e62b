const data = JSON.parse(document.getElementById("data").textContent);
const timeline = document.getElementById("timeline");
const showBatch = showTimeline(timeline, data.timeline, data.batches);

if (data.batches) {
  showBatches(document.querySelector("#batches canvas"), data.batches, (group) => {
    showBatch(group);
    timeline.scrollIntoView({ block: "nearest" });
  });
}
showFlame(document.getElementById("flame"), data.flame);

for (const button of document.querySelectorAll(".fix button")) {
  // The fix is selected too, for a browser that keeps its clipboard from a page.
  button.onclick = async () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard?.writeText(button.previousElementSibling.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
}
