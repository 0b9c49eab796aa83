<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <name>model-made by Maskwright</name>
      <labels>
        <label>
          <name>ground</name>
          <color>#0072b2</color>
        </label>
        <label>
          <name>pond</name>
          <color>#e69f00</color>
        </label>
        <label>
          <name>hedge</name>
          <color>#00ffcc</color>
        </label>
      </labels>
    </task>
  </meta>
  <image id="0" name="gone.png" width="40" height="32">
    <mask rle="0, 96, 13, 27, 13, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 14, 17, 8, 1, 14, 15, 24, 14, 27, 13, 14, 26, 15, 25, 14, 26, 14, 26, 14, 26, 14, 26, 14, 26, 15, 25, 14, 26, 15, 25, 14, 26, 14, 28, 12, 28, 12, 24" left="0" top="0" width="40" height="32" label="ground" source="auto" occluded="0" z_order="0" />
    <mask rle="4, 8, 5, 12, 1, 14, 1, 14, 1, 29, 1, 14, 1, 14, 1, 14, 1, 14, 1, 29, 1, 29, 1, 14, 3, 12, 3, 12, 1" left="2" top="15" width="15" height="17" label="pond" source="auto" occluded="0" z_order="0" />
    <mask rle="1, 13, 1, 181, 1, 12, 2, 13" left="15" top="2" width="14" height="16" label="hedge" source="auto" occluded="0" z_order="0" />
  </image>
</annotations>