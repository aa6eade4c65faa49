"""Common words. Each is one token for GPT-2, SmolLM2, T5 and XLM-R, and so for most models."""

_TEXT = """
about above add after again against age ago air all almost alone along also although always among
an and animal another answer any area around as ask at away baby back ball base be because bed been
before begin being below best better between big black blue boat body book both bottom box boy
bright build built business but buy by call called can car care case catch center certain change
check child children city class clear close cold color come common complete copy correct could
country course cut dark data day death deep did different direction distance do does dog done door
down draw dry during each early earth easy edge eight either else end energy enough especially even
ever every everything example except eye face fact fall family famous far farm fast father feel
feet felt few field figure find fine fire first fish five flat floor fly follow food foot for form
found four free friend from front full fun game get girl give glass go going gold gone good got
government great green ground group grow had hair half hand happy hard has have head heart heat
heavy held help her here high him history hold home horse hot hour house how human important in
information inside instead into is it its job just keep kind know land language large last late
later learn leave left length less let letter level life light like line list little live lived
living long look lost lot low machine made main make man many map mark market matter may maybe me
mean men middle might mind minute model modern money more most mother mouth move much music must my
name natural near necessary need never new next night no north not nothing now number object of off
often oil old on once one only open or order other our out outside over own page paper part past
pattern pay people perhaps person picture piece place plan plane play point poor power present
probably problem process put question quite rain ran rather reach read reading ready real really
reason record red remember rest result right river road rock room round run said same say school
sea second see seen sent service set seven shape she ship short should show shown side simple since
single six size skin sky sleep small so soft some someone something soon sound south space special
speed spring stand start state stay step still stood stop store story street strong study subject
such sun surface system table take talk tall team tell test than that the their them then there
these thing things think third this those though thought three through time to today together too
top town travel tree trip true try turn two type under unit until up upon us use used using usually
value very view voice wall want war warm was watch water way we weather week well went were what
when where whether which while white who why wide wild will wind window winter with within without
woman wood word words work world would write year years yes yet young your
"""
WORDS = tuple(_TEXT.split())
