from onceproof.jobs.admin.diffs import by_file
from onceproof.jobs.pipelines.evidence import Change, Findings

CUT = """diff --git a/a b/c.py b/a b/c.py
@@ -1 +1,2 @@
-diff --git a/x b/x
+++ one
+two
diff --git a/first.lock b/first.lock
@@ -0,0 +9000 @@
+1
[onceproof] 1,234 bytes left out
+8999
diff --git "a/z\\t\\303\\251" "b/z\\t\\303\\251"
@@ -0,0 +1 @@
+z
"""


def test_every_changed_file_is_listed_and_one_that_was_cut_says_so():
    paths = ("a b/c.py", "first.lock", "main.py", "z\té")
    files = by_file(Findings(diff=CUT, changes=tuple(Change(path, "M") for path in paths)))
    assert [(it.path, it.count("added"), it.count("removed"), it.is_whole) for it in files] == [
        ("a b/c.py", 2, 1, True),
        ("first.lock", 1, 0, False),
        ("main.py", 0, 0, False),
        ("z\té", 1, 0, True),
    ]
