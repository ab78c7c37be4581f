// Flower draws every state that it does not know in grey.
jQuery(document).on("draw.dt", () => {
  const colours = {
    OUTCOME_UNKNOWN: "text-bg-warning",
    AWAITING_REVIEW: "text-bg-info",
    ABORTED: "text-bg-danger",
  };
  for (const badge of document.querySelectorAll("#tasks-table .badge")) {
    const colour = colours[badge.textContent];
    if (colour) badge.classList.replace("text-bg-secondary", colour);
  }
});
